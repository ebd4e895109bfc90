#include "drivers/token_rules.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "format/header.h"
#include "runtime/scratch.h"

namespace fakelowp {
namespace {

bool contains(Range range, int64_t value) { return value >= range.begin && value < range.end; }

Tokens from_position(Tokens tokens, int64_t start) {
  return tokens.subspan(std::clamp<int64_t>(start, 0, std::ssize(tokens)));
}

// Applies any kind of rule to one sequence's scores.
class Editor {
 public:
  Editor(const FloatingKernels& kernels, Tokens tokens, std::span<float> scores)
      : kernels_(kernels), tokens_(tokens), scores_(scores), all_{0, std::ssize(scores)} {}

  void operator()(const Ban& rule) const {
    if (rule.ending.size() > tokens_.size()) return;
    if (!std::ranges::equal(tokens_.last(rule.ending.size()), rule.ending)) return;
    for (const int64_t token : rule.tokens) ban(token);
  }

  void operator()(const Force& rule) const {
    ban(all_);
    for (const int64_t token : rule.tokens) {
      require(contains(all_, token), "the forced token ", token, " is outside the vocabulary of ",
              all_.end);
      scores_[token] = 0;
    }
  }

  void operator()(const PenalizeTokens& rule) const { penalize(rule.tokens, rule.penalty); }

  void operator()(const PenalizeRepeats& rule) const {
    penalize(from_position(tokens_, rule.start), rule.penalty);
  }

  void operator()(const BanRepeatedNgrams& rule) const {
    if (rule.size < 1 || rule.size > std::ssize(tokens_)) return;
    const Tokens ending = tokens_.last(rule.size - 1);
    for (size_t next = ending.size(); next < tokens_.size(); ++next) {
      if (std::ranges::equal(tokens_.first(next).last(ending.size()), ending)) ban(tokens_[next]);
    }
  }

  // A segment of text lies between two timestamps, and time never goes back:
  //
  //     <0.00> some text <2.40> <2.40> more text <5.00> <end of text>
  void operator()(const PairTimestamps& rule) const {
    require(contains({0, all_.end - 1}, rule.no_timestamps), "the vocabulary of ", all_.end,
            " has no timestamps after token ", rule.no_timestamps);
    const Range timestamps{rule.no_timestamps + 1, all_.end};
    const auto is_timestamp = [&](int64_t token) { return contains(timestamps, token); };
    const Tokens said = from_position(tokens_, rule.start);
    const bool is_after_timestamp = !said.empty() && is_timestamp(said.back());
    const bool has_ended_segment =
        is_after_timestamp && said.size() > 1 && !is_timestamp(said[said.size() - 2]);
    ban(rule.no_timestamps);
    if (is_after_timestamp) ban(has_ended_segment ? Range{0, rule.end_of_text} : timestamps);
    if (const auto last = std::find_if(said.rbegin(), said.rend(), is_timestamp);
        last != said.rend()) {
      ban({timestamps.begin, has_ended_segment ? *last : *last + 1});
    }
    if (std::ssize(tokens_) == rule.start) {
      ban({0, timestamps.begin});
      ban({timestamps.begin + std::min(rule.latest_first, all_.end) + 1, all_.end});
    }
    if (rule.follows_mass && outweigh_earlier_tokens(timestamps)) ban({0, timestamps.begin});
  }

  void operator()(const Normalize& /*rule*/) const {
    kernels_.softmax(scores_.data(), round_up(all_.end, kPanelWidth), /*is_log=*/true);
  }

 private:
  void ban(int64_t token) const {
    if (contains(all_, token)) scores_[token] = -INFINITY;
  }

  void ban(Range tokens) const {
    tokens = tokens.clipped_to(all_);
    if (tokens.size() > 0) std::fill_n(&scores_[tokens.begin], tokens.size(), -INFINITY);
  }

  // All are read before any is written, so a token that comes twice is penalized once.
  void penalize(Tokens tokens, float penalty) const {
    Scratch scratch;
    auto* before = scratch.take<float>(std::ssize(tokens));
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (contains(all_, tokens[i])) before[i] = scores_[tokens[i]];
    }
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (!contains(all_, tokens[i])) continue;
      scores_[tokens[i]] = before[i] < 0 ? before[i] * penalty : before[i] / penalty;
    }
  }

  // Whether these tokens together are likelier than any one before them.
  bool outweigh_earlier_tokens(Range tokens) const {
    const int64_t padded = round_up(tokens.size(), kPanelWidth);
    Scratch scratch;
    auto* own = scratch.take<float>(padded);
    std::fill(std::copy_n(&scores_[tokens.begin], tokens.size(), own), own + padded, -INFINITY);
    const int64_t best = std::max_element(own, own + padded) - own;
    if (own[best] == -INFINITY) return false;
    kernels_.softmax(own, padded, /*is_log=*/true);
    const float together = scores_[tokens.begin + best] - own[best];
    const auto is_as_likely = [together](float score) { return !(score < together); };
    return std::ranges::count_if(scores_.first(tokens.begin), is_as_likely) == 0;
  }

  const FloatingKernels& kernels_;
  Tokens tokens_;
  std::span<float> scores_;
  Range all_;
};

}  // namespace

void apply_rules(const FloatingKernels& kernels, std::span<const TokenRule> rules,
                 Sequence sequence, std::span<float> scores) {
  const Editor editor(kernels, sequence.tokens, scores);
  for (const TokenRule& rule : rules) {
    if (contains(rule.rows, sequence.row) && contains(rule.lengths, std::ssize(sequence.tokens))) {
      std::visit(editor, rule.edit);
    }
  }
}

}  // namespace fakelowp
