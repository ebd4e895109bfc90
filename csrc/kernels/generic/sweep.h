// Covers a sheet of sums with register tiles.
#pragma once

namespace fakelowp {
namespace {

// A `Kernel` has a `kShape`, and a `run<kRows, kPanels>(args, row, panel)` for one tile.

template <typename Kernel, int kRows, int kPanels, typename Args>
FLP_INLINE void sweep_rows(const Args& args, int64_t row, int64_t rows, int64_t panel) {
  for (; row + kRows <= rows; row += kRows) Kernel::template run<kRows, kPanels>(args, row, panel);
  if constexpr (kRows > 1) {
    if (row < rows) sweep_rows<Kernel, kRows - 1, kPanels>(args, row, rows, panel);
  }
}

// With `kWidens`, a sheet with few rows spends the spare accumulators on more panels.
// Without, it takes one panel at a time.
template <typename Kernel, int kRows = Kernel::kShape.rows, typename Args>
void sweep(const Args& args, int64_t rows, int64_t columns) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return sweep<Kernel, kRows - 1>(args, rows, columns);
  }
  constexpr bool kIsThin = kRows < Kernel::kShape.rows;
  constexpr int kAffordable =
      kIsThin && !Kernel::kWidens ? 1 : Kernel::kShape.rows * Kernel::kShape.panels / kRows;
  constexpr int kPanels = kAffordable >= 4 ? 4 : kAffordable >= 2 ? 2 : 1;
  const int64_t panels = ceil_div(columns, kPanelWidth);
  int64_t panel = 0;
  for (; panel + kPanels <= panels; panel += kPanels) {
    if constexpr (kIsThin) {  // `rows` is kRows, so there is no remainder
      Kernel::template run<kRows, kPanels>(args, 0, panel);
    } else {
      sweep_rows<Kernel, kRows, kPanels>(args, 0, rows, panel);
    }
  }
  for (; panel < panels; ++panel) sweep_rows<Kernel, kRows, 1>(args, 0, rows, panel);
}

template <typename Vector, int kRows, int kPanels>
struct Accumulators {
  Vector at[kRows][kPanels][kPanelVectors] = {};

  // Replaces each accumulator by `Step::apply(accumulator, its place in the tile)`.
  template <typename Step, typename T>
  FLP_INLINE void exchange_with(T* first, int64_t stride) {
    FLP_UNROLL for (int r = 0; r < kRows; ++r) {
      FLP_UNROLL for (int p = 0; p < kPanels; ++p) {
        FLP_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          at[r][p][v] = Step::apply(at[r][p][v], first + r * stride + p * kPanelWidth + v * kLanes);
        }
      }
    }
  }

  struct Load {
    FLP_INLINE static Vector apply(Vector /*old*/, void* place) { return load<Vector>(place); }
  };
  struct Store {
    FLP_INLINE static Vector apply(Vector sum, void* place) {
      store(place, sum);
      return Vector{};
    }
  };

  template <typename T>
  FLP_INLINE void load_from(T* first, int64_t stride) {
    exchange_with<Load>(first, stride);
  }
  template <typename T>
  FLP_INLINE void move_to(T* first, int64_t stride) {
    exchange_with<Store>(first, stride);
  }
};

}  // namespace
}  // namespace fakelowp
