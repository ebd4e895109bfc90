// Chooses the next tokens from a model's logits. Nothing here sorts the vocabulary.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/matrix.h"
#include "drivers/cpu.h"
#include "drivers/token_rules.h"

namespace fakelowp {

// The filters apply in this order. A draw depends only on the seed, and on its sequence's row and
// length. So neither the rest of the batch nor checking several positions at once can change it.
struct Sampling {
  uint64_t seed;
  float temperature = 1;
  int64_t top_k = INT64_MAX;  // tokens that tie with the last of them stay too
  double top_p = 1;
  float min_p = 0;
};

// `logits` has a row for each sequence. Without sampling, the first of the best tokens is chosen.
void choose_tokens(const Cpu& cpu, std::span<const TokenRule> rules,
                   const std::optional<Sampling>& sampling, const Input& logits,
                   std::span<const Sequence> sequences, int64_t* chosen);

struct Continuation {
  float score;
  int64_t beam;  // its row of the logits
  int64_t token;
};

// The `count` best of each group of `beams` rows, best first. A score is that of the beam, plus the
// token's log-probability after the rules. If too few tokens are allowed, the rest have -inf.
std::vector<Continuation> best_continuations(const Cpu& cpu, std::span<const TokenRule> rules,
                                             const Input& logits,
                                             std::span<const Sequence> sequences,
                                             std::span<const float> beam_scores, int64_t beams,
                                             int64_t count);

}  // namespace fakelowp
