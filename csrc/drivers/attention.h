// softmax(scale * q k^T + mask) v, in an order that depends on no other query and no hidden key.
#pragma once

#include <cstdint>
#include <span>

#include "base/matrix.h"
#include "drivers/cpu.h"

namespace fakelowp {

// A matrix for each head of each sequence. Strides count elements, and 0 repeats.
struct Heads {
  Input first;  // of the first head of the first sequence
  int64_t sequences = 0;
  int64_t count = 0;
  int64_t sequence_stride = 0;
  int64_t head_stride = 0;

  Input of(int64_t sequence, int64_t head) const {
    Input matrix = first;
    matrix.data =
        advanced(first.data, sequence * sequence_stride + head * head_stride, first.dtype);
    return matrix;
  }
};

struct AttentionOptions {
  float scale;
  // Queries by keys. As uint8, 0 hides a key. As floats it is added, and -1e38 or less hides it.
  Heads mask = {};
  // The queries stand at the last keys' positions, and see no later key.
  bool causal = false;
  int64_t window = 0;  // if not 0, a causal query sees only so many keys
  // If there are any, each sequence has only so many queries and keys. The rest of y is left.
  std::span<const int64_t> lengths = {};
  // For integer attention. If not 0, a scaled score s becomes softcap * tanh(s / softcap).
  float softcap = 0;
};

// Consecutive query heads share a key head, and each has at least one feature. y has a row for each
// query, with its heads side by side.
void attention(const Cpu& cpu, const Heads& queries, const Heads& keys, const Heads& values,
               const AttentionOptions& options, const Output& y);

// The same in integers. Keys and values may each be uint8 rows from drivers/quantized_heads.h.
void integer_attention(const Cpu& cpu, const Heads& queries, const Heads& keys, const Heads& values,
                       const AttentionOptions& options, const Output& y);

// All kinds of attention take this many rows at a time through all their steps.
constexpr int64_t kAttentionBlockRows = 24;

// So few rows would spend longer on laying the keys out than on their products.
constexpr int64_t kFewRows = kAttentionBlockRows / 2;

// How many of a head's rows make one job.
int64_t attention_job_rows(const Threads& threads, int64_t heads, int64_t rows);

}  // namespace fakelowp
