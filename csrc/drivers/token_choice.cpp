#include "drivers/token_choice.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/error.h"
#include "format/header.h"
#include "runtime/scratch.h"

namespace fakelowp {
namespace {

using Scores = std::span<float>;

// With -inf up to a whole panel, as the softmax kernel wants it.
Scores padded_scores(int64_t count, Scratch& scratch) {
  const int64_t padded = round_up(count, kPanelWidth);
  auto* scores = scratch.take<float>(padded);
  std::fill(scores + count, scores + padded, -INFINITY);
  return {scores, static_cast<size_t>(count)};
}

Scores scores_of_row(const Input& logits, int64_t row, Scratch& scratch) {
  const Scores scores = padded_scores(logits.columns, scratch);
  read_floats(logits, {row, row + 1}, {0, logits.columns}, scores.data(), 0);
  return scores;
}

// Calls `visit(index)`, in order, on each score that is NaN or at least `least`. That may rise on
// the way. Most blocks have no such score, which the compiler's vectors soon find out.
template <typename Visit>
void for_each_from(Scores scores, const float& least, const Visit& visit) {
  for (const Range block : Pieces{{0, std::ssize(scores)}, 128}) {
    int lower = 0;
    for (int64_t i = block.begin; i < block.end; ++i) lower += static_cast<int>(scores[i] < least);
    for (int64_t i = block.begin; i < block.end && lower < block.size(); ++i) {
      if (!(scores[i] < least)) visit(i);
    }
  }
}

// As in torch, NaN counts as the largest.
int64_t first_largest(Scores scores) {
  int64_t best = 0;
  float least = -FLT_MAX;
  for_each_from(scores, least, [&](int64_t i) {
    if (std::isnan(scores[best]) || scores[i] <= scores[best]) return;
    best = i;
    least = std::isnan(scores[i]) ? INFINITY : scores[i];
  });
  return best;
}

// The `count` best tokens and all that tie with them, in the vocabulary's order. None is banned.
std::vector<int64_t> best_tokens(Scores scores, int64_t count) {
  std::vector<int64_t> tokens;
  float least = -FLT_MAX;
  const auto drop_the_rest = [&] {
    if (std::ssize(tokens) <= count) return;
    std::vector<float> values(tokens.size());
    std::ranges::transform(tokens, values.begin(), [&](int64_t token) { return scores[token]; });
    std::ranges::nth_element(values, values.begin() + (count - 1), std::greater<>());
    least = values[count - 1];
    std::erase_if(tokens, [&](int64_t token) { return scores[token] < least; });
  };
  size_t room = 2 * count;
  for_each_from(scores, least, [&](int64_t token) {
    require(!std::isnan(scores[token]), "the model's logits contain NaN or infinity");
    tokens.push_back(token);
    if (tokens.size() < room) return;
    drop_the_rest();
    room = 2 * tokens.size();
  });
  drop_the_rest();
  return tokens;
}

// Masses are whole multiples of 2^-48, so their sums depend on no order.
constexpr float kWholeMass = 0x1p48F;

struct Candidate {
  auto operator<=>(const Candidate&) const = default;

  int64_t mass;
  int64_t index;
};

int64_t mass_of(std::span<const Candidate> candidates) {
  return std::accumulate(candidates.begin(), candidates.end(), int64_t{0},
                         [](int64_t sum, Candidate each) { return sum + each.mass; });
}

// The last that is needed to reach this mass, from the likeliest down. Each round halves the rest.
Candidate last_of_nucleus(std::vector<Candidate> candidates, int64_t mass) {
  std::span<Candidate> rest = candidates;
  while (rest.size() > 1) {
    const auto half = std::ssize(rest) / 2;
    std::ranges::nth_element(rest, rest.begin() + half, std::greater<>());
    const int64_t of_likelier = mass_of(rest.first(half));
    rest = of_likelier >= mass ? rest.first(half) : rest.subspan(half);
    if (of_likelier < mass) mass -= of_likelier;
  }
  return rest[0];
}

// Those that pass top-p and min-p. The scores become probabilities.
std::vector<Candidate> likely_tokens(const FloatingKernels& kernels, const Sampling& sampling,
                                     Scores scores) {
  for (float& score : scores) score /= sampling.temperature;
  const int64_t best = first_largest(scores);
  require(std::isfinite(scores[best]),
          "no token can be drawn: all are banned, or the logits contain NaN or infinity");
  kernels.softmax(scores.data(), round_up(std::ssize(scores), kPanelWidth), /*is_log=*/false);
  // Even if all tokens were below this, together they would lie outside the nucleus.
  const auto outside =
      static_cast<float>((1 - sampling.top_p) / static_cast<double>(scores.size()));
  const float least =
      std::min(std::max({sampling.min_p * scores[best], outside, 1 / kWholeMass}), scores[best]);
  std::vector<Candidate> candidates;
  for_each_from(scores, least, [&](int64_t i) {
    candidates.push_back({static_cast<int64_t>(scores[i] * kWholeMass), i});
  });
  if (sampling.top_p < 1) {
    const auto mass = static_cast<int64_t>(sampling.top_p * kWholeMass);
    const Candidate last = last_of_nucleus(candidates, mass);
    std::erase_if(candidates, [&](Candidate each) { return each < last; });
  }
  return candidates;
}

// One step of Steele, Lea and Flood's SplitMix64.
uint64_t mixed(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

int64_t draw(std::span<const Candidate> candidates, uint64_t seed, Sequence sequence) {
  const uint64_t random = mixed(mixed(mixed(seed) + sequence.row) + sequence.tokens.size());
  const auto total = static_cast<unsigned __int128>(mass_of(candidates));
  auto rest = static_cast<int64_t>(total * random >> 64);
  return std::ranges::find_if(candidates, [&](Candidate each) { return (rest -= each.mass) < 0; })
      ->index;
}

int64_t sample(const FloatingKernels& kernels, const Sampling& sampling, Sequence sequence,
               Scores scores) {
  if (sampling.top_k >= std::ssize(scores)) {
    return draw(likely_tokens(kernels, sampling, scores), sampling.seed, sequence);
  }
  const std::vector<int64_t> tokens = best_tokens(scores, sampling.top_k);
  require(!tokens.empty(), "no token can be drawn: all are banned");
  Scratch scratch;
  const Scores best = padded_scores(std::ssize(tokens), scratch);
  std::ranges::transform(tokens, best.begin(), [&](int64_t token) { return scores[token]; });
  return tokens[draw(likely_tokens(kernels, sampling, best), sampling.seed, sequence)];
}

}  // namespace

void choose_tokens(const Cpu& cpu, std::span<const TokenRule> rules,
                   const std::optional<Sampling>& sampling, const Input& logits,
                   std::span<const Sequence> sequences, int64_t* chosen) {
  run_jobs(cpu.threads, logits.rows, static_cast<double>(logits.columns), [&](int64_t row) {
    Scratch scratch;
    const Scores scores = scores_of_row(logits, row, scratch);
    apply_rules(cpu.kernels.floating, rules, sequences[row], scores);
    chosen[row] = sampling ? sample(cpu.kernels.floating, *sampling, sequences[row], scores)
                           : first_largest(scores);
  });
}

std::vector<Continuation> best_continuations(const Cpu& cpu, std::span<const TokenRule> rules,
                                             const Input& logits,
                                             std::span<const Sequence> sequences,
                                             std::span<const float> beam_scores, int64_t beams,
                                             int64_t count) {
  std::vector<std::vector<Continuation>> of_rows(logits.rows);
  run_jobs(cpu.threads, logits.rows, static_cast<double>(4 * logits.columns), [&](int64_t row) {
    Scratch scratch;
    const Scores scores = scores_of_row(logits, row, scratch);
    const TokenRule normalize{Normalize{}};
    apply_rules(cpu.kernels.floating, {&normalize, 1}, sequences[row], scores);
    apply_rules(cpu.kernels.floating, rules, sequences[row], scores);
    for (const int64_t token : best_tokens(scores, count)) {
      of_rows[row].push_back({beam_scores[row] + scores[token], row, token});
    }
  });
  std::vector<Continuation> best;
  for (const Range rows : Pieces{{0, logits.rows}, beams}) {
    std::vector<Continuation> all;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      all.insert(all.end(), of_rows[row].begin(), of_rows[row].end());
    }
    std::ranges::stable_sort(all, std::greater<>(), &Continuation::score);
    all.resize(count, {-INFINITY, rows.begin, 0});
    best.insert(best.end(), all.begin(), all.end());
  }
  return best;
}

}  // namespace fakelowp
