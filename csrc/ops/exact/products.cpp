// Products of matrices, and attention. Each sum is one chain of fused multiply-adds, in which a
// zero changes nothing. So it does not matter which of these torch picks for a given shape.
#include <ATen/ExpandUtils.h>
#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include "ops/exact/mode.h"
#include "ops/exact/table.h"

namespace fakelowp::ops::exact {
namespace {

Tensor product(const Tensor& a, const Tensor& b, const OptionalTensor& addend = {},
               const Scalar& alpha = 1, const Scalar& beta = 1) {
  static const Ours op("float_matmul");
  const at::ScalarType dtype = a.scalar_type();
  const bool agree = b.scalar_type() == dtype && (!addend || addend->scalar_type() == dtype);
  if (!agree || a.dim() == 0 || b.dim() == 0 || a.sym_size(-1) > kMaxFeatures) return kDeclined;
  return op(a, b, addend, alpha.toDouble(), beta.toDouble());
}

// These operators take fixed numbers of dimensions, and do not broadcast.
void add_product(Table& table, const char* name, const char* name_with_addend, int64_t left,
                 int64_t right) {
  const auto fits = [=](const Tensor& a, const Tensor& b) {
    return a.dim() == left && b.dim() == right && (left < 3 || a.sym_size(0) == b.sym_size(0));
  };
  table.add(name, Takes::kFloats, [=](const Tensor& a, const Tensor& b) {
    return fits(a, b) ? product(a, b) : kDeclined;
  });
  if (name_with_addend == nullptr) return;
  table.add(name_with_addend, Takes::kFloats,
            [=](const Tensor& addend, const Tensor& a, const Tensor& b, const Scalar& beta,
                const Scalar& alpha) {
              return fits(a, b) ? product(a, b, addend, alpha, beta) : kDeclined;
            });
}

Tensor linear_layer(const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
  if (!bias) return product(x, weight.t());
  if (x.dim() < 3 || weight.dim() != 2 || bias->dim() > 1) return product(x, weight.t(), bias);
  const Tensor rows = product(x.flatten(0, -2), weight.t(), bias);  // one tall product
  return rows.defined() ? rows.unflatten_symint(0, x.sym_sizes().slice(0, x.dim() - 1)) : kDeclined;
}

// Substitution: each row that is solved is taken out of those that are not.
Tensor solve_triangular(const Tensor& a, const Tensor& b, bool upper, bool left,
                        bool has_unit_diagonal) {
  if (a.dim() < 2 || b.dim() < 2) return kDeclined;
  if (!left) {
    const Tensor transposed = solve_triangular(a.mT(), b.mT(), !upper, true, has_unit_diagonal);
    return transposed.defined() ? transposed.mT() : kDeclined;
  }
  const int64_t count = a.sym_size(-1).guard_int(__FILE__, __LINE__);
  if (a.sym_size(-2) != count || b.sym_size(-2) != count) return kDeclined;
  const Tensor x =
      at::broadcast_tensors({a.narrow(-1, 0, 1), b})[1].clone(at::MemoryFormat::Contiguous);
  for (int64_t step = 0; step < count; ++step) {
    const int64_t k = upper ? count - 1 - step : step;
    const Tensor row = x.narrow(-2, k, 1);
    const Tensor column = a.narrow(-1, k, 1);
    if (!has_unit_diagonal) row.div_(column.narrow(-2, k, 1));
    const Range rest = upper ? Range{0, k} : Range{k + 1, count};
    x.slice(-2, rest.begin, rest.end).sub_(column.slice(-2, rest.begin, rest.end) * row);
  }
  return x;
}

// As (batch, heads, positions, features), with the leading dimensions broadcast to `batch`.
Tensor as_heads(Tensor x, c10::SymIntArrayRef batch) {
  while (x.dim() < std::ssize(batch) + 3) x = x.unsqueeze(0);
  at::SymDimVector shape(batch);
  shape.append(3, -1);
  return batch.empty() ? x.unsqueeze(0) : x.expand_symint(shape).flatten(0, -4);
}

Tensor attend(const Tensor& query, Tensor key, Tensor value, OptionalTensor mask, double dropout,
              bool is_causal, std::optional<double> scale, bool shares_heads) {
  static const Ours in_floats("attention");
  static const Ours in_integers("integer_attention");
  const Ours& op = attends_in_integers() ? in_integers : in_floats;
  const at::ScalarType dtype = query.scalar_type();
  if (dropout != 0 || (is_causal && mask) || key.scalar_type() != dtype ||
      value.scalar_type() != dtype || std::min({query.dim(), key.dim(), value.dim()}) < 2) {
    return kDeclined;
  }
  // torch lines the first query up with the first key, and we the last with the last.
  const SymInt queries = query.sym_size(-2);
  if (is_causal && key.sym_size(-2) < queries) {
    mask = query.new_ones_symint({queries, key.sym_size(-2)}, at::kBool).tril();
    is_causal = false;
  } else if (is_causal) {
    key = key.narrow_symint(-2, 0, queries);
    value = value.narrow_symint(-2, 0, queries);
  }
  at::SymDimVector batch;
  for (const Tensor& x : {query, key, value}) {
    batch = at::infer_size_symdimvector(batch,
                                        x.sym_sizes().slice(0, std::max<int64_t>(x.dim() - 3, 0)));
  }
  Tensor q = as_heads(query, batch);
  Tensor k = as_heads(key, batch);
  Tensor v = as_heads(value, batch);
  if (!shares_heads) {
    const SymInt heads = q.sym_size(1).max(k.sym_size(1)).max(v.sym_size(1));
    for (Tensor* x : {&q, &k, &v}) *x = x->expand_symint({-1, heads, -1, -1});
  }
  if (mask) mask = as_heads(*mask, batch);
  Tensor y = op(q, k, v, mask, is_causal, 0, scale).transpose(1, 2);
  // Models count on torch's layout, which is the query's where its fast kernel runs.
  const bool is_by_position = query.dim() == 4 && v.sym_size(3) == q.sym_size(3) &&
                              query.sym_stride(3) == 1 && query.sym_stride(1) < query.sym_stride(2);
  if (!is_by_position) y = y.contiguous();
  if (!batch.empty()) return y.unflatten_symint(0, batch);
  return std::max({query.dim(), key.dim(), value.dim()}) == 2 ? y[0][0] : y[0];
}

}  // namespace

void add_products(Table& table) {
  using enum Takes;
  add_product(table, "dot", nullptr, 1, 1);
  add_product(table, "mv", "addmv", 2, 1);
  add_product(table, "mm", "addmm", 2, 2);
  add_product(table, "bmm", "baddbmm", 3, 3);
  table.add("matmul", kFloats, [](const Tensor& a, const Tensor& b) { return product(a, b); });
  table.add("linear", kFloats,
            [](const Tensor& x, const Tensor& weight, const OptionalTensor& bias) {
              return linear_layer(x, weight, bias);
            });
  table.add("_grouped_mm", kFloats,
            [](const Tensor& x, const Tensor& weights, const OptionalTensor& ends,
               const OptionalTensor& bias, OptionalType dtype) {
              static const Ours op("grouped_matmul");
              const bool is_usual = x.dim() == 2 && weights.dim() == 3 && ends && !bias;
              return is_usual && dtype.value_or(x.scalar_type()) == x.scalar_type()
                         ? op(x, weights, ends)
                         : kDeclined;
            });
  // opt_einsum would order the products by their sizes, which the batch changes.
  table.add(
      "einsum", kAnyType,
      [](std::string_view equation, at::TensorList operands) {
        return at::einsum(equation, operands);
      },
      Gradient::kOfParts);
  table.keep("einsum", [](const BoxedCall& call) {
    return call.argument(2).isNone() && !call.keys.has(c10::DispatchKey::Tracer);
  });
  table.add("linalg_solve_triangular", kFloat32,
            [](const Tensor& a, const Tensor& b, bool upper, bool left, bool has_unit_diagonal) {
              return solve_triangular(a, b, upper, left, has_unit_diagonal);
            });
  table.add(
      "scaled_dot_product_attention", kFloats,
      [](const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
         double dropout, bool is_causal, std::optional<double> scale, bool shares_heads) {
        return attend(query, key, value, mask, dropout, is_causal, scale, shares_heads);
      },
      // torch's would pass a gradient through a query whose keys all have the lowest addend.
      Gradient::kOfParts);
}

}  // namespace fakelowp::ops::exact
