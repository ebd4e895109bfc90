// Convolutions, average pooling and interpolation.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "ops/exact/table.h"

namespace fakelowp::ops::exact {
namespace {

using Symbols = c10::SymIntArrayRef;

// One setting may stand for all the axes.
std::vector<int64_t> for_each_axis(Sizes settings, int64_t axes) {
  return settings.size() == 1 ? std::vector(axes, settings[0]) : settings.vec();
}

struct Convolution {
  std::vector<int64_t> stride;
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
  std::vector<int64_t> output_padding;
  int64_t groups;
};

// Each input pixel is multiplied by the whole kernel, and the taps are then added in order to the
// outputs that they fall on.
Tensor convolve_transposed(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                           const Convolution& how) {
  const int64_t axes = x.dim() - 2;
  const Sizes kernel = weight.sizes().slice(2);
  at::SymDimVector shape{x.sym_size(0), weight.size(1) * how.groups};
  for (int64_t axis = 0; axis < axes; ++axis) {
    const int64_t extra = how.output_padding[axis];
    if (extra < 0 || extra >= std::max(how.stride[axis], how.dilation[axis]) ||
        how.padding[axis] < 0)
      return kDeclined;
    shape.push_back((x.sym_size(2 + axis) - 1) * how.stride[axis] +
                    (kernel[axis] - 1) * how.dilation[axis] + 1 + extra);
  }
  const Tensor pixels = x.to(at::kFloat).flatten(2).unflatten(1, {how.groups, -1});
  const Tensor taps = weight.to(at::kFloat).flatten(2).unflatten(0, {how.groups, -1});
  Tensor y = pixels.new_zeros_symint(shape);
  for (int64_t tap = 0; tap < taps.size(3); ++tap) {
    Tensor targets = y;
    for (int64_t axis = axes - 1, rest = tap; axis >= 0; rest /= kernel[axis--]) {
      const int64_t first = rest % kernel[axis] * how.dilation[axis];
      const SymInt last = first + (x.sym_size(2 + axis) - 1) * how.stride[axis];
      targets = targets.slice_symint(2 + axis, first, last + 1, how.stride[axis]);
    }
    targets.add_(at::matmul(taps.select(3, tap).mT(), pixels).view_as(targets));
  }
  for (int64_t axis = 0; axis < axes; ++axis) {
    y = y.narrow_symint(2 + axis, how.padding[axis], shape[2 + axis] - 2 * how.padding[axis]);
  }
  return (bias ? (y.movedim(1, -1) + *bias).movedim(-1, 1) : y).to(x.scalar_type());
}

void add_convolution(Table& table) {
  table.add(
      "convolution", Takes::kFloats,
      [](const Tensor& x, const Tensor& weight, const OptionalTensor& bias, Sizes stride,
         Sizes padding, Sizes dilation, bool is_transposed, Sizes output_padding, int64_t groups) {
        static const Ours op("float_conv");
        const int64_t axes = weight.dim() - 2;
        const Convolution how{for_each_axis(stride, axes), for_each_axis(padding, axes),
                              for_each_axis(dilation, axes), for_each_axis(output_padding, axes),
                              groups};
        const auto fits = [axes](const auto& settings) { return std::ssize(settings) == axes; };
        if (x.dim() != weight.dim() || x.scalar_type() != weight.scalar_type() ||
            !fits(how.stride) || !fits(how.padding) || !fits(how.dilation) ||
            !fits(how.output_padding)) {
          return kDeclined;
        }
        const Tensor y = is_transposed
                             ? convolve_transposed(x, weight, bias, how)
                             : op(x, weight, bias, how.stride, how.padding, how.dilation, groups);
        // As in torch, channels come last if they do in either operand.
        const at::MemoryFormat format =
            std::max(x.suggest_memory_format(), weight.suggest_memory_format());
        return y.defined() ? y.contiguous(format) : kDeclined;
      });
}

// Calls `resample(x, dim, axis)` for each of the last axes, from the last one back.
template <typename Resample>
Tensor along_each_axis(const Tensor& x, int64_t axes, const Resample& resample) {
  Tensor y = x;
  for (int64_t axis = axes - 1; axis >= 0; --axis) y = resample(y, axis - axes, axis);
  return y.contiguous(x.suggest_memory_format());
}

void add_average_pooling(Table& table, int64_t axes) {
  const std::string suffix = std::to_string(axes) + "d";
  const auto fits = [axes](const Tensor& x) { return x.dim() == axes + 1 || x.dim() == axes + 2; };
  table.add("avg_pool" + suffix, Takes::kFloat32,
            [=](const Tensor& x, Sizes kernel_size, Sizes stride, Sizes padding, bool ceil_mode,
                bool count_padding, std::optional<int64_t> divisor) {
              static const Ours op("average_pool");
              const auto kernels = for_each_axis(kernel_size, axes);
              const auto strides = stride.empty() ? kernels : for_each_axis(stride, axes);
              const auto paddings = for_each_axis(padding, axes);
              for (const auto& settings : {kernels, strides}) {
                if (std::ssize(settings) != axes || std::ranges::min(settings) < 1)
                  return kDeclined;
              }
              if (!fits(x) || divisor || std::ssize(paddings) != axes) return kDeclined;
              return along_each_axis(x, axes, [&](const Tensor& y, int64_t dim, int64_t axis) {
                const int64_t step = strides[axis];
                const SymInt end = y.sym_size(dim) + paddings[axis];
                const SymInt room =
                    end + paddings[axis] - kernels[axis] + (ceil_mode ? step - 1 : 0);
                // No window starts in the padding at the end.
                const SymInt size = (room.min(end - 1) + step) / step;
                return op(y, dim, size, kernels[axis], step, paddings[axis], count_padding);
              });
            });
  table.add("_adaptive_avg_pool" + suffix, Takes::kFloat32, [=](const Tensor& x, Symbols sizes) {
    static const Ours op("average_pool");
    if (!fits(x) || std::ssize(sizes) != axes || std::ranges::count(sizes, SymInt(0)) > 0)
      return kDeclined;
    return along_each_axis(x, axes, [&](const Tensor& y, int64_t dim, int64_t axis) {
      return op(y, dim, sizes[axis]);
    });
  });
}

// There is an argument of type `Scales` for each axis.
template <typename... Scales>
void add_interpolation(Table& table, const char* name, bool is_cubic, bool antialiases) {
  table.add(name, Takes::kFloat32,
            [=](const Tensor& x, Symbols sizes, bool aligns_corners, Scales... given) {
              static const Ours op("interpolate");
              const std::array scales{given...};
              if (x.dim() != std::ssize(scales) + 2 || sizes.size() != scales.size())
                return kDeclined;
              return along_each_axis(
                  x, std::ssize(scales), [&](const Tensor& y, int64_t dim, int64_t axis) {
                    return op(y, dim, sizes[axis], is_cubic, aligns_corners, antialiases,
                              scales[axis] > 0 ? scales[axis] : std::nullopt);
                  });
            });
}

// Bilinear or nearest, with zeros or the border beyond the image.
Tensor sample_grid(const Tensor& x, const Tensor& grid, int64_t mode, int64_t padding,
                   bool aligns_corners) {
  if (mode > 1 || padding > 1 || x.dim() != 4 || grid.dim() != 4 || grid.sym_size(3) != 2)
    return kDeclined;
  const SymInt height = x.sym_size(2);
  const SymInt width = x.sym_size(3);
  const auto place = [&](int64_t axis, const SymInt& size) {
    const Tensor share = (grid.select(3, axis).flatten(1).unsqueeze(1) + 1) / 2;
    const Tensor position = aligns_corners ? share * (size - 1) : share * size - 0.5;
    return padding == 1 ? position.clamp(0, size - 1) : position;
  };
  const auto pixel = [&](const Tensor& row, const Tensor& column) {
    const Tensor is_outside = ~((row >= 0) & (row < height) & (column >= 0) & (column < width));
    const Tensor index =
        (row.to(at::kLong) * width + column.to(at::kLong)).masked_fill(is_outside, 0);
    return x.flatten(2)
        .gather(2, index.expand_symint({-1, x.sym_size(1), -1}))
        .masked_fill(is_outside, 0);
  };
  const Tensor row = place(1, height);
  const Tensor column = place(0, width);
  const auto across = [&](const Tensor& line) {
    const Tensor left = column.floor();
    return pixel(line, left) * (left + 1 - column) + pixel(line, left + 1) * (column - left);
  };
  const Tensor top = row.floor();
  const Tensor y = mode == 1 ? pixel(row.round(), column.round())
                             : across(top) * (top + 1 - row) + across(top + 1) * (row - top);
  return y.unflatten_symint(2, grid.sym_sizes().slice(1, 2));
}

}  // namespace

void add_images(Table& table) {
  using Scale = std::optional<double>;
  add_convolution(table);
  add_average_pooling(table, 2);
  add_average_pooling(table, 3);
  add_interpolation<Scale>(table, "upsample_linear1d", false, false);
  add_interpolation<Scale, Scale>(table, "upsample_bilinear2d", false, false);
  add_interpolation<Scale, Scale>(table, "upsample_bicubic2d", true, false);
  add_interpolation<Scale, Scale>(table, "_upsample_bilinear2d_aa", false, true);
  add_interpolation<Scale, Scale>(table, "_upsample_bicubic2d_aa", true, true);
  add_interpolation<Scale, Scale, Scale>(table, "upsample_trilinear3d", false, false);
  table.add(
      "grid_sampler_2d", Takes::kFloat32,
      [](const Tensor& x, const Tensor& grid, int64_t mode, int64_t padding, bool aligns_corners) {
        return sample_grid(x, grid, mode, padding, aligns_corners);
      });
}

}  // namespace fakelowp::ops::exact
