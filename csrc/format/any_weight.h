// What can be asked of a packed weight of any kind.
#pragma once

#include "base/index.h"
#include "format/header.h"
#include "quant/weights.h"

namespace fakelowp {

// Of the weight as it was given for packing: with groups, `columns` is one group's inputs.
struct WeightShape {
  int64_t rows;
  int64_t columns;
};

WeightShape shape_of(Packed packed);

// Writes the float32 weight that `packed` stands for.
void unpack(Packed packed, float* weight);

// The same for some of its rows.
void unpack(const Threads& threads, Packed packed, Range rows, float* slice);

// Writes the weight's rows with these numbers, which have to be valid.
void unpack_rows(const Threads& threads, Packed packed, std::span<const int64_t> rows,
                 const Output& y);

QuantizedWeight unpack_quantized(Packed packed);

// What the header says, less what depends on the values alone.
Properties describe(Packed packed);

}  // namespace fakelowp
