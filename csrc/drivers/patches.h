// Which pixels of an image each pixel of a convolution's output sees.
//
// Pixels are numbered image by image, with the last axis fastest, and a *tap* is a place in the
// kernel, numbered in the same way. Along the last axis, taps that see neighbouring pixels make a
// *stretch*, which is one copy if channels come last. In the top row, with a padding of 1:
//
//     taps       pixels      stretches
//     0 1 2       .  .  .    taps 0 to 2 are zeros
//     3 4 5       4  5  6    taps 3 to 5 start at pixel 4
//     6 7 8      12 13 14    taps 6 to 8 start at pixel 12
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "base/index.h"
#include "kernels/sheet.h"

namespace fakelowp {

// The defaults stand for an axis that the convolution lacks.
struct Axis {
  int64_t size = 1;  // of the input
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  int64_t reach() const { return (kernel - 1) * dilation + 1; }
  int64_t outputs() const { return (size + 2 * padding - reach()) / stride + 1; }
  bool holds(int64_t position) const { return position >= 0 && position < size; }
};

struct Stretch {
  static constexpr int64_t kPadding = -1;

  int64_t first_tap;
  int64_t taps;
  int64_t pixel;  // under the first tap, or kPadding
};

struct Patches {
  int64_t taps() const { return planes.kernel * rows.kernel * columns.kernel; }
  // Of one image.
  int64_t input_pixels() const { return planes.size * rows.size * columns.size; }
  int64_t output_pixels() const { return planes.outputs() * rows.outputs() * columns.outputs(); }
  // Whether each patch is just the pixel with its own number.
  bool are_pixels() const {
    return std::ranges::all_of(std::array{planes, rows, columns}, [](const Axis& axis) {
      return axis.kernel == 1 && axis.stride == 1 && axis.padding == 0;
    });
  }

  // Calls `visit(patch, stretch)` for all the stretches of some patches, which it counts from 0.
  template <typename Visit>
  void for_each_stretch(Range some, const Visit& visit) const {
    const int64_t width = columns.outputs();
    for (int64_t line = some.begin / width; line * width < some.end; ++line) {
      const Range in_line = some.clipped_to({line * width, (line + 1) * width});
      for (int64_t kernel_line = 0; kernel_line < planes.kernel * rows.kernel; ++kernel_line) {
        const int64_t start = start_of(line, kernel_line);
        for (int64_t patch = in_line.begin; patch < in_line.end; ++patch) {
          along_line(start, patch - line * width, kernel_line * columns.kernel,
                     [&](Stretch stretch) { visit(patch - some.begin, stretch); });
        }
      }
    }
  }

  // Lays some patches out as rows. Padding is filled with the byte `zero`.
  template <typename Value>
  void gather(Sheet<const Value> pixels, Range some, Sheet<Value> target, int zero) const {
    const int64_t channels = pixels.columns;
    for_each_stretch(some, [&](int64_t patch, Stretch stretch) {
      Value* place = target.row(patch) + stretch.first_tap * channels;
      if (stretch.pixel == Stretch::kPadding) {
        std::memset(place, zero, stretch.taps * channels * sizeof(Value));
      } else if (pixels.stride == channels) {
        std::memcpy(place, pixels.row(stretch.pixel), stretch.taps * channels * sizeof(Value));
      } else {
        for (int64_t tap = 0; tap < stretch.taps; ++tap) {
          copy_pixel(pixels.row(stretch.pixel + tap), channels, place + tap * channels);
        }
      }
    });
  }

  Axis planes;
  Axis rows;
  Axis columns;

 private:
  // A group's channels are often one cache line, which takes less time to copy than a call does.
  template <typename Value>
  static void copy_pixel(const Value* pixel, int64_t channels, Value* target) {
    constexpr size_t kLine = 64;
    if (channels * sizeof(Value) == kLine) {
      std::memcpy(target, pixel, kLine);
    } else {
      std::copy_n(pixel, channels, target);
    }
  }

  // The first pixel of the input's line that a line of the output sees with a line of the kernel.
  int64_t start_of(int64_t line, int64_t kernel_line) const {
    const auto position = [](const Axis& axis, int64_t output, int64_t tap) {
      return output * axis.stride - axis.padding + tap * axis.dilation;
    };
    const int64_t output_plane = line / rows.outputs();
    const int64_t image = output_plane / planes.outputs();
    const int64_t plane =
        position(planes, output_plane % planes.outputs(), kernel_line / rows.kernel);
    const int64_t row = position(rows, line % rows.outputs(), kernel_line % rows.kernel);
    if (!planes.holds(plane) || !rows.holds(row)) return Stretch::kPadding;
    return ((image * planes.size + plane) * rows.size + row) * columns.size;
  }

  template <typename Visit>
  void along_line(int64_t start, int64_t output, int64_t first_tap, const Visit& visit) const {
    const int64_t taps = columns.kernel;
    if (start == Stretch::kPadding) return visit({first_tap, taps, Stretch::kPadding});
    const int64_t left = output * columns.stride - columns.padding;
    if (columns.dilation == 1 && left >= 0 && left + taps <= columns.size) [[likely]] {
      return visit({first_tap, taps, start + left});
    }
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t column = left + tap * columns.dilation;
      visit({first_tap + tap, 1, columns.holds(column) ? start + column : Stretch::kPadding});
    }
  }
};

}  // namespace fakelowp
