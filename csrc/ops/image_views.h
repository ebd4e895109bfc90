// From batches of images to the core's views. A batch has a dimension of channels, and then its
// axes.
#pragma once

#include "drivers/images.h"
#include "drivers/patches.h"
#include "ops/tensor_views.h"

namespace fakelowp::ops {

Patches checked_patches(const Tensor& x, Sizes kernel_size, Sizes stride, Sizes padding,
                        Sizes dilation);
// That of a result with a pixel for each patch of `x`.
at::DimVector patched_shape(const Tensor& x, int64_t channels, const Patches& patches);

bool has_channels_last(const Tensor& x);
Tensor empty_images(Sizes shape, at::ScalarType dtype, bool channels_last);
// `x` itself, if it is dense with its channels last.
Tensor with_channels_last(const Tensor& x);
// `x` itself, if one stride walks all of an image's pixels. `view_images` needs that.
Tensor with_even_pixels(const Tensor& x);
Images view_images(const Tensor& x);

}  // namespace fakelowp::ops
