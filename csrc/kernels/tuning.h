// What a set says about a product kernel, so that drivers need to assume nothing.
#pragma once

namespace fakelowp {

// A tile is the part of the output that a kernel keeps in registers: rows of x by panels.
struct TileShape {
  int rows;
  int panels;
};

// No tile is wider, even when it has few rows and registers to spare.
constexpr int kMostTilePanels = 4;

struct Tuning {
  TileShape tile;
  // Roughly, on one core with many rows. It decides only when a call is worth more threads.
  double products_per_cycle;
};

template <typename Args>
struct ProductKernel {
  void (*run)(const Args& args);
  Tuning tuning;
};

}  // namespace fakelowp
