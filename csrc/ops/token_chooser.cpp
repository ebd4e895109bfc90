// Chooses tokens for the loop in torch_fakelowp/hf/generation, which gives it its rules once.
#include <torch/custom_class.h>

#include "drivers/token_choice.h"
#include "ops/options.h"
#include "ops/registration.h"
#include "ops/tensor_views.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

using Integers = std::vector<int64_t>;
using Bounds = std::tuple<int64_t, int64_t>;

Range range_of(Bounds bounds) { return {std::get<0>(bounds), std::get<1>(bounds)}; }

// The logits of a step, and the sequences that they follow.
class StepResults {
 public:
  StepResults(const Tensor& logits, const Tensor& tokens, const Integers& rows, int64_t positions)
      : logits_(logits), tokens_(as_int64(tokens, "tokens")), rows_(rows) {
    require(logits.is_cpu() && logits.dim() == 3 && logits.numel() > 0 && tokens.is_cpu() &&
                tokens.dim() == 2 && logits.size(0) == tokens.size(0) &&
                logits.size(0) == std::ssize(rows) && positions > 0 &&
                positions <= std::min(logits.size(1), tokens.size(1) + 1),
            "logits of shape ", logits.sizes(), " do not have ", positions,
            " positions on the CPU for each of ", rows.size(), " sequences of shape ",
            tokens.sizes());
  }

  // These two go back by some positions from the last.
  Input logits(int64_t back) const {
    const Dtype dtype = floating_dtype(logits_, "logits");
    const int64_t offset = (logits_.size(1) - 1 - back) * logits_.stride(1);
    return {advanced(logits_.const_data_ptr(), offset, dtype),
            dtype,
            logits_.size(0),
            logits_.size(2),
            logits_.stride(0),
            logits_.stride(2)};
  }

  std::vector<Sequence> sequences(int64_t back) const {
    std::vector<Sequence> all;
    const Tokens tokens(tokens_.const_data_ptr<int64_t>(), tokens_.numel());
    const int64_t length = tokens_.size(1);
    for (const int64_t row : rows_) {
      all.push_back({row, tokens.subspan(all.size() * length, length - back)});
    }
    return all;
  }

 private:
  const Tensor& logits_;
  Tensor tokens_;
  const Integers& rows_;
};

Tensor extended(std::span<const Sequence> sequences, const Integers& chosen) {
  Tensor y = empty({std::ssize(sequences), std::ssize(sequences[0].tokens) + 1}, at::kLong);
  auto* target = y.mutable_data_ptr<int64_t>();
  for (size_t i = 0; i < sequences.size(); ++i) {
    target = std::ranges::copy(sequences[i].tokens, target).out;
    *target++ = chosen[i];
  }
  return y;
}

class TokenChooser : public torch::CustomClassHolder {
 public:
  void ban(Integers tokens, Integers ending, Bounds lengths, Bounds rows) {
    rules_.push_back(
        {Ban{std::move(tokens), std::move(ending)}, range_of(lengths), range_of(rows)});
  }

  void force(Integers tokens, Bounds lengths) {
    rules_.push_back({Force{std::move(tokens)}, range_of(lengths)});
  }

  void penalize_tokens(double penalty, Integers tokens, Bounds rows) {
    rules_.push_back(
        {PenalizeTokens{to_float32(penalty), std::move(tokens)}, TokenRule::kAll, range_of(rows)});
  }

  void penalize_repeats(double penalty, int64_t start, Bounds rows) {
    rules_.push_back(
        {PenalizeRepeats{to_float32(penalty), start}, TokenRule::kAll, range_of(rows)});
  }

  void ban_repeated_ngrams(int64_t size) { rules_.push_back({BanRepeatedNgrams{size}}); }

  void pair_timestamps(int64_t end_of_text, int64_t no_timestamps, int64_t start,
                       int64_t latest_first, bool follows_mass) {
    rules_.push_back(
        {PairTimestamps{end_of_text, no_timestamps, start, latest_first, follows_mass}});
  }

  void normalize() { rules_.push_back({Normalize{}}); }

  void sample(int64_t seed, double temperature, int64_t top_k, double top_p, double min_p) {
    TORCH_CHECK(
        temperature > 0 && top_k > 0 && top_p >= 0 && top_p <= 1 && min_p >= 0 && min_p <= 1,
        "temperature and top_k have to be positive, and top_p and min_p from 0 to 1");
    sampling_ = {static_cast<uint64_t>(seed), to_float32(temperature), top_k, top_p,
                 to_float32(min_p)};
  }

  // The last `guesses` of the tokens stay as long as they are what would have been chosen. One new
  // token follows them. It returns the sequences then, and all that it chose, position by position.
  std::tuple<Tensor, Integers> choose(const Tensor& logits, const Tensor& tokens,
                                      const Integers& rows, int64_t guesses) const {
    return named("generate", [&] {
      const StepResults step(logits, tokens, rows, guesses + 1);
      Integers all;
      Integers chosen(rows.size());
      for (int64_t back = guesses;; --back) {
        const std::vector<Sequence> sequences = step.sequences(back);
        choose_tokens(current_cpu(), rules_, sampling_, step.logits(back), sequences,
                      chosen.data());
        all.insert(all.end(), chosen.begin(), chosen.end());
        const auto last = [](Sequence guessed) { return guessed.tokens.back(); };
        if (back == 0 || !std::ranges::equal(chosen, step.sequences(back - 1), {}, {}, last)) {
          return std::tuple(extended(sequences, chosen), all);
        }
      }
    });
  }

  // The scores, beams and tokens of `best_continuations`.
  std::tuple<std::vector<double>, Integers, Integers> continue_beams(
      const Tensor& logits, const Tensor& tokens, const Integers& rows,
      const std::vector<double>& scores, int64_t beams, int64_t count) const {
    return named("generate", [&] {
      const StepResults step(logits, tokens, rows, 1);
      require(beams > 0 && count > 0 && rows.size() % beams == 0 && scores.size() == rows.size(),
              rows.size(), " sequences with ", scores.size(), " scores are no groups of ", beams);
      const IeeeArithmetic ieee;
      const std::vector<float> beam_scores(scores.begin(), scores.end());
      std::tuple<std::vector<double>, Integers, Integers> best;
      for (const auto [score, beam, token] :
           best_continuations(current_cpu(), rules_, step.logits(0), step.sequences(0), beam_scores,
                              beams, count)) {
        std::get<0>(best).push_back(score);
        std::get<1>(best).push_back(beam);
        std::get<2>(best).push_back(token);
      }
      return best;
    });
  }

 private:
  std::vector<TokenRule> rules_;
  std::optional<Sampling> sampling_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  library.class_<TokenChooser>("_TokenChooser")
      .def(torch::init<>())
      .def("ban", &TokenChooser::ban)
      .def("force", &TokenChooser::force)
      .def("penalize_tokens", &TokenChooser::penalize_tokens)
      .def("penalize_repeats", &TokenChooser::penalize_repeats)
      .def("ban_repeated_ngrams", &TokenChooser::ban_repeated_ngrams)
      .def("pair_timestamps", &TokenChooser::pair_timestamps)
      .def("normalize", &TokenChooser::normalize)
      .def("sample", &TokenChooser::sample)
      .def("choose", &TokenChooser::choose)
      .def("continue_beams", &TokenChooser::continue_beams);
}

}  // namespace fakelowp::ops
