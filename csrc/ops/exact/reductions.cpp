// Sums and what is made of them, softmax, and sorting.
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>
#include <ATen/WrapDimUtilsMulti.h>

#include <numeric>

#include "ops/exact/mode.h"
#include "ops/exact/table.h"

namespace fakelowp::ops::exact {
namespace {

using Dims = at::OptionalIntArrayRef;

class Reduction {
 public:
  // No dimensions stand for all of them.
  Reduction(const Tensor& x, Dims dims, bool keepdim) : x_(at::atleast_1d(x)) {
    const auto is_reduced = at::dim_list_to_bitset(dims && dims->empty() ? Dims() : dims, x_.dim());
    for (int64_t dim = 0; dim < x_.dim(); ++dim) {
      if (is_reduced[dim]) dims_.push_back(dim);
      if (!is_reduced[dim] || (keepdim && x.dim() > 0)) {
        shape_.push_back(is_reduced[dim] ? SymInt(1) : x_.sym_size(dim));
      }
    }
  }

  // In float64, one axis at a time from the last, so that any of them may be padded.
  Tensor sum() const {
    static const Ours op("sum");
    Tensor sums = x_;
    for (auto dim = dims_.rbegin(); dim != dims_.rend(); ++dim) sums = op(sums, *dim);
    return sums.view_symint(shape_);
  }

  // Over all the axes as if they were one, as a norm takes them.
  Tensor mean() const {
    static const Ours op("mean");
    at::DimVector together(dims_.size());
    std::iota(together.begin(), together.end(), dims_.front());
    const Tensor merged = x_.movedim(dims_, together).flatten(together.front(), together.back());
    return op(merged, together.front()).view_symint(shape_);
  }

  SymInt count() const {
    SymInt count = 1;
    for (const int64_t dim : dims_) count *= x_.sym_size(dim);
    return count;
  }

 private:
  Tensor x_;
  at::DimVector dims_;
  at::SymDimVector shape_;
};

// Sums are the one thing that float64 tensors get too.
bool is_summed(at::ScalarType dtype) { return is_served(dtype) || dtype == at::kDouble; }

Tensor sum_of(const Tensor& x, Dims dims, bool keepdim, OptionalType given) {
  const at::ScalarType dtype = given.value_or(x.scalar_type());
  return is_summed(dtype) ? Reduction(x.to(dtype), dims, keepdim).sum().to(dtype) : kDeclined;
}

Tensor mean_of(const Tensor& x, Dims dims, bool keepdim, OptionalType given) {
  const at::ScalarType dtype = given.value_or(x.scalar_type());
  return is_summed(dtype) ? Reduction(x.to(dtype), dims, keepdim).mean() : kDeclined;
}

// Without a correction, it is the variance that our LayerNorm takes.
Tensor variance_of(const Tensor& x, Dims dims, const std::optional<Scalar>& given, bool keepdim) {
  const Tensor deviations = x - x.mean(dims, true);
  const Reduction squares(deviations * deviations, dims, keepdim);
  const Scalar correction = given.value_or(1);
  if (correction.equal(0)) return squares.mean();
  return squares.sum() /
         (at::scalar_tensor(squares.count(), at::kDouble) - correction).clamp_min(0);
}

Tensor norm_of(const Tensor& x, const Scalar& order, Dims dims, bool keepdim) {
  const double p = order.toDouble();
  const Tensor sizes = x.abs();
  if (p == INFINITY) return sizes.amax(dims.value_or(Sizes()), keepdim);
  if (p == -INFINITY) return sizes.amin(dims.value_or(Sizes()), keepdim);
  if (p == 0) return (x != 0).sum(dims, keepdim, at::kFloat);
  return p == 1 ? sizes.sum(dims, keepdim) : sizes.pow(p).sum(dims, keepdim).pow(1 / p);
}

void add_sums(Table& table) {
  using enum Takes;
  using Correction = const std::optional<Scalar>&;
  table.add("sum", kAnyType,
            [](const Tensor& x, OptionalType dtype) { return sum_of(x, {}, false, dtype); });
  table.add("sum.dim_IntList", kAnyType,
            [](const Tensor& x, Dims dims, bool keepdim, OptionalType dtype) {
              return sum_of(x, dims, keepdim, dtype);
            });
  table.add("mean", kAnyType,
            [](const Tensor& x, OptionalType dtype) { return mean_of(x, {}, false, dtype); });
  table.add("mean.dim", kAnyType, [](const Tensor& x, Dims dims, bool keepdim, OptionalType dtype) {
    return mean_of(x, dims, keepdim, dtype);
  });
  table.add("var.correction", kFloat32,
            [](const Tensor& x, Dims dims, Correction correction, bool keepdim) {
              return variance_of(x, dims, correction, keepdim);
            });
  table.add("std.correction", kFloat32,
            [](const Tensor& x, Dims dims, Correction correction, bool keepdim) {
              return variance_of(x, dims, correction, keepdim).to(at::kFloat).sqrt();
            });
  table.add(
      "var_mean.correction", kFloats,
      [](const Tensor& x, Dims dims, Correction correction, bool keepdim) {
        return std::tuple(x.var(dims, correction, keepdim), x.mean(dims, keepdim));
      },
      Gradient::kOfParts);
  table.add(
      "std_mean.correction", kFloats,
      [](const Tensor& x, Dims dims, Correction correction, bool keepdim) {
        return std::tuple(x.std(dims, correction, keepdim), x.mean(dims, keepdim));
      },
      Gradient::kOfParts);
  table.add("linalg_vector_norm", kFloats,
            [](const Tensor& x, const Scalar& order, Dims dims, bool keepdim, OptionalType given) {
              const at::ScalarType dtype = given.value_or(x.scalar_type());
              return is_served(dtype) ? norm_of(x.to(at::kFloat), order, dims, keepdim).to(dtype)
                                      : kDeclined;
            });
  table.add("norm.ScalarOpt_dim", kFloat32,
            [](const Tensor& x, const std::optional<Scalar>& order, Sizes dims, bool keepdim) {
              return norm_of(x, order.value_or(2), dims, keepdim);
            });
  table.add("norm.Scalar", kFloat32,
            [](const Tensor& x, const Scalar& order) { return norm_of(x, order, {}, false); });
  // torch picks one of two formulas by the number of rows.
  table.add("cdist", kFloat32, [](const Tensor& a, const Tensor& b, double p) {
    constexpr int64_t kRowsAtOnce = 16;  // which bounds the memory for the differences
    if (a.dim() < 2 || b.dim() < 2 || a.sym_size(-1) != b.sym_size(-1) || p < 0) return kDeclined;
    std::vector<Tensor> parts = a.split(kRowsAtOnce, -2);
    for (Tensor& part : parts) part = norm_of(part.unsqueeze(-2) - b.unsqueeze(-3), p, -1, false);
    return at::cat(parts, -2);
  });
  table.add("logsumexp", kNumbers, [](const Tensor& x, Sizes dims, bool keepdim) {
    const Tensor origin = x.amax(dims, true).nan_to_num(0, 0, 0);
    const Tensor sums = (x - origin).exp().sum(dims, keepdim);
    return sums.log() + origin.reshape_as(sums);
  });
  table.add(
      "prod.dim_int", kFloats, [](const Tensor& x, int64_t dim, bool keepdim, OptionalType dtype) {
        const Tensor last = at::atleast_1d(x).cumprod(dim, dtype).select(dim, -1).contiguous();
        return keepdim && x.dim() > 0 ? last.unsqueeze(dim) : last;
      });
  table.add("prod", kFloats,
            [](const Tensor& x, OptionalType dtype) { return x.flatten().prod(0, false, dtype); });
  table.add("mse_loss", kFloat32, [](const Tensor& x, const Tensor& target, int64_t reduction) {
    Tensor squares = (x - target).square();
    if (reduction == at::Reduction::None) return squares;
    return reduction == at::Reduction::Mean ? squares.mean() : squares.sum();
  });
  // In float32, torch adds these in the order of the indices.
  table.add("index_add", kAnyType,
            [](const Tensor& x, int64_t dim, const Tensor& index, const Tensor& terms,
               const Scalar& alpha) {
              if (!is_served(x.scalar_type()) || terms.scalar_type() != x.scalar_type())
                return kDeclined;
              return x.to(at::kFloat)
                  .index_add(dim, index, terms.to(at::kFloat) * alpha)
                  .to(x.scalar_type());
            });
  table.add(
      "scatter_add", kFloats,
      [](const Tensor& x, int64_t dim, const Tensor& index, const Tensor& terms) {
        if (terms.scalar_type() != x.scalar_type()) return kDeclined;
        return x.to(at::kFloat).scatter_add(dim, index, terms.to(at::kFloat)).to(x.scalar_type());
      });
}

void add_softmax(Table& table) {
  for (const bool is_log : {false, true}) {
    table.add(is_log ? "_log_softmax" : "_softmax", Takes::kFloats,
              [is_log](const Tensor& x, int64_t dim, bool half_to_float) {
                static const Ours op("softmax");
                if (half_to_float) return kDeclined;
                const Tensor rows = at::atleast_1d(x).transpose(dim, -1);
                return op(rows, is_log).transpose(dim, -1).contiguous().view_as(x);
              });
  }
}

// Integers that rank as the stable sort does, and of which no two are equal.
Tensor sort_keys(const Tensor& rows, bool descending) {
  const Tensor bits = (rows.to(at::kFloat) + 0).view(at::kInt);  // adding turns -0 into 0
  const Tensor ranks =
      at::where(bits < 0, bits.bitwise_xor(INT32_MAX), bits).masked_fill(rows.isnan(), INT32_MAX);
  const Tensor places = at::arange(rows.sym_size(-1), at::kLong);
  return ranks.to(at::kLong) * (int64_t{1} << 32) + (descending ? -places : places);
}

Tensor top_indices(const Tensor& x, const SymInt& k, int64_t dim, bool largest) {
  constexpr int64_t kLongestToSort = 256;
  if (!is_served(x.scalar_type()) || TORCH_GUARD_OR_FALSE(x.sym_size(dim).sym_le(kLongestToSort))) {
    return x.argsort(/*stable=*/true, dim, largest).narrow_symint(dim, 0, k);
  }
  const Tensor keys = sort_keys(x.detach().transpose(dim, -1), largest);
  const OutsideMode outside;
  return std::get<1>(keys.topk_symint(k, -1, largest)).transpose(dim, -1);
}

// Of equal values the first comes first. A NaN is larger than any number.
void add_sorting(Table& table) {
  using enum Takes;
  table.add(
      "sort", kAnyType,
      [](const Tensor& x, int64_t dim, bool descending) {
        return x.sort(/*stable=*/true, dim, descending);
      },
      Gradient::kOfParts);
  table.add(
      "sort.stable", kAnyType,
      [](const Tensor& x, std::optional<bool> /*stable*/, int64_t dim, bool descending) {
        return x.sort(/*stable=*/true, dim, descending);
      },
      Gradient::kOfParts);
  table.add(
      "topk", kAnyType,
      // NOLINTNEXTLINE(performance-unnecessary-value-param): torch passes symbols by value
      [](const Tensor& x, SymInt k, int64_t dim, bool largest) {
        if (x.dim() == 0 || k < 0 || k > x.sym_size(dim)) return std::tuple(kDeclined, kDeclined);
        const Tensor indices = top_indices(x, k, dim, largest).contiguous();
        return std::tuple(x.gather(dim, indices), indices);
      },
      Gradient::kOfParts);
}

}  // namespace

void add_reductions(Table& table) {
  add_sums(table);
  add_softmax(table);
  add_sorting(table);
}

}  // namespace fakelowp::ops::exact
