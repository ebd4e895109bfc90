// Cache blocking for every product with a PanelWeight.
#pragma once

#include "base/matrix.h"
#include "format/panels.h"
#include "linear/runtime.h"

namespace fakelowp {

// What a floating-point scheme adds to the blocking.
class PanelScheme {
 public:
  virtual ~PanelScheme() = default;
  // Rounds a copy of x in place, and returns the kernel for it. Its rows are padded with zeros to
  // whole vectors. `k` says which inputs it holds; they come in ascending order.
  virtual PanelKernel prepare(Tile<float> x, Range k) = 0;
};

// A block of sums in scratch memory, onto which products are added.
class PanelProduct {
 public:
  // `rows` and `columns` are the task's.
  PanelProduct(Range rows, Range columns, int64_t chunk, Scratch& scratch);

  // Calls `compute` for each block of the task, with `sums` standing for +0.
  template <typename Compute>
  void for_each_block(const Compute& compute) {
    for (const Range rows : row_blocks_) {
      for (const Range columns : column_blocks_) {
        start(rows, columns);
        compute();
      }
    }
  }

  // Adds the block's rows of `x` times `panels`, which start at the block's first column.
  void add(const Input& x, const uint8_t* panels, int64_t step_bytes, PanelScheme& scheme);
  void add(const Input& x, const PanelWeight& weight, PanelScheme& scheme) {
    add(x, weight.address(columns_.begin, 0), weight.step_bytes(), scheme);
  }

  // Writes alpha * sums + beta * bias. `bias` has one row, or the output's shape.
  struct Finish {
    Input bias = {};
    float alpha = 1;
    float beta = 1;
    bool relu = false;
  };
  void finish(const KernelSet& kernels, const Finish& finish, const Output& y);

  Tile<float> sums();
  Range rows() const { return rows_; }
  Range columns() const { return columns_; }
  int64_t most_columns() const { return sums_.stride; }

 private:
  void start(Range rows, Range columns);

  Pieces row_blocks_;
  Pieces column_blocks_;
  int64_t chunk_;
  int64_t depth_;
  Tile<float> x_;
  Tile<float> sums_;
  float* spare_;  // unfinished chunks, and then the bias
  Range rows_;
  Range columns_;
  bool fresh_ = true;
};

// `cost` is in units of a fused multiply-add.
Work panel_work(int64_t rows, const PanelWeight& weight, double cost);

}  // namespace fakelowp
