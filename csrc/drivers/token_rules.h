// What generating does to a sequence's scores before it chooses the next token. Each rule has the
// effect of one of transformers' logits processors.
#pragma once

#include <cstdint>
#include <span>
#include <variant>
#include <vector>

#include "base/index.h"
#include "kernels/kernel_set.h"

namespace fakelowp {

using Tokens = std::span<const int64_t>;

// `row` is its place in the first batch, which it keeps when other sequences leave.
struct Sequence {
  int64_t row;
  Tokens tokens;
};

// Tokens outside the vocabulary are passed over, unless they are forced.
struct Ban {
  std::vector<int64_t> tokens;
  std::vector<int64_t> ending = {};  // which a sequence needs to have for this to apply
};

struct Force {
  std::vector<int64_t> tokens;
};

// A penalty divides a positive score, and multiplies a negative one.
struct PenalizeTokens {
  float penalty;
  std::vector<int64_t> tokens;
};

struct PenalizeRepeats {
  float penalty;
  int64_t start;  // the first position that counts
};

struct BanRepeatedNgrams {
  int64_t size;
};

// Whisper's vocabulary is text, then special tokens from `end_of_text` on, and then timestamps.
struct PairTimestamps {
  int64_t end_of_text;
  int64_t no_timestamps;  // the last token before the timestamps
  int64_t start;          // the prompt's length
  int64_t latest_first;   // how many timestamps in the first one may lie
  bool follows_mass;      // whether all timestamps together can outweigh the best other token
};

struct Normalize {};

struct TokenRule {
  static constexpr Range kAll{0, INT64_MAX};

  std::variant<Ban, Force, PenalizeTokens, PenalizeRepeats, BanRepeatedNgrams, PairTimestamps,
               Normalize>
      edit;
  Range lengths = kAll;  // of the sequences that it applies to
  Range rows = kAll;
};

// `scores` is followed by -inf up to a whole panel.
void apply_rules(const FloatingKernels& kernels, std::span<const TokenRule> rules,
                 Sequence sequence, std::span<float> scores);

}  // namespace fakelowp
