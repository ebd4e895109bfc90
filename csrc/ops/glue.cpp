#include "ops/glue.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/accumulate.h>
#include <pthread.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <atomic>

#include "base/float_environment.h"

namespace fakelowp::ops {
namespace {

// OpenMP hangs in a child that was forked after its threads had started.
std::atomic<bool> in_forked_child = false;
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

void parallel_for(int64_t count, const std::function<void(int64_t)>& task) {
  at::parallel_for(0, count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) task(index);
  });
}

void refuse_device(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = torch::jit::peek(*stack, i, arguments.size());
    if (!value.isTensor()) continue;
    const Tensor& tensor = value.toTensor();
    TORCH_CHECK(!tensor.is_nested(), op.schema().name(), ": ", arguments[i].name(),
                " is a nested tensor, expected a padded one");
    TORCH_CHECK(tensor.is_cpu(), op.schema().name(), ": ", arguments[i].name(), " is on ",
                tensor.device(), ", but these are CPU layers; move it with .cpu()");
    TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_quantized(), op.schema().name(), ": ",
                arguments[i].name(),
                " is sparse, quantized or opaque, expected a plain dense tensor");
  }
  TORCH_CHECK(false, op.schema().name(), ": expected plain CPU tensors");
}

std::optional<Dtype> dtype_of(at::ScalarType type) {
  switch (type) {
    case at::kFloat: return Dtype::kFloat32;
    case at::kHalf: return Dtype::kFloat16;
    case at::kBFloat16: return Dtype::kBFloat16;
    case at::kDouble: return Dtype::kFloat64;
    case at::kByte: return Dtype::kUInt8;
    case at::kChar: return Dtype::kInt8;
    case at::kInt: return Dtype::kInt32;
    default: return std::nullopt;
  }
}

// The one stride that walks all dimensions but the last, if there is one.
std::optional<int64_t> common_row_stride(const Tensor& x) {
  int64_t row_stride = 0;
  int64_t rows = 1;
  for (int64_t dim = x.dim() - 2; dim >= 0; --dim) {
    if (x.size(dim) == 1) continue;
    if (rows == 1) row_stride = x.stride(dim);
    if (x.stride(dim) != row_stride * rows) return std::nullopt;
    rows *= x.size(dim);
  }
  return row_stride;
}

}  // namespace

void implement_for(torch::Library& library, const char* schema, c10::DispatchKey key,
                   torch::CppFunction kernel) {
  const std::string name(schema, std::string_view(schema).find('('));
  library.impl(name.c_str(), torch::dispatch(key, std::move(kernel)));
}

void declare(torch::Library& library, const char* schema, torch::CppFunction kernel) {
  library.def(schema, {at::Tag::pt2_compliant_tag});
  implement_for(library, schema, c10::DispatchKey::CPU, std::move(kernel));
  for (const auto key :
       {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::NestedTensorCPU}) {
    implement_for(library, schema, key, torch::CppFunction::makeFromBoxedFunction<refuse_device>());
  }
}

void refuse_backward(torch::Library& library, const char* schema) {
  implement_for(library, schema, c10::DispatchKey::Autograd,
                torch::autograd::autogradNotImplementedFallback());
}

Runtime runtime() {
  const bool serial = in_forked_child || at::in_parallel_region();
  return {active_kernel_set(), serial ? 1 : at::get_num_threads(), parallel_for};
}

size_t choose(const char* name, std::string_view value,
              std::initializer_list<std::string_view> choices) {
  const auto* found = std::find(choices.begin(), choices.end(), value);
  if (found != choices.end()) return found - choices.begin();
  fail(name, " is '", value, "', expected one of '", c10::Join("', '", choices), "'");
}

float to_float32(double value) {
  const IeeeArithmetic ieee;
  // Volatile, or the compiler may round it outside the guard.
  const volatile double exact = value;
  const volatile auto rounded = static_cast<float>(exact);
  return rounded;
}

std::string dtype_name(const Tensor& tensor) {
  return std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

Dtype floating_dtype(const Tensor& tensor, const char* name) {
  const std::optional<Dtype> dtype = dtype_of(tensor.scalar_type());
  if (dtype && is_floating(*dtype)) return *dtype;
  fail(name, " is ", dtype_name(tensor), ", expected float32, float16, bfloat16 or float64");
}

Tensor empty(at::IntArrayRef shape, at::ScalarType dtype) {
  return at::detail::empty_cpu(shape, dtype);
}

Packed view_packed(const Tensor& packed) {
  if (packed.scalar_type() != at::kByte || packed.dim() != 2) {
    fail("packed is a ", dtype_name(packed), " tensor of shape ", packed.sizes(),
         ", expected the two-dimensional uint8 result of a *_pack operator");
  }
  require(packed.is_contiguous(), "packed has strides ", packed.strides(),
          ", expected a contiguous tensor");
  // Only packing writes through this pointer, and never to a caller's tensor.
  return {const_cast<uint8_t*>(packed.const_data_ptr<uint8_t>()), packed.size(0), packed.size(1)};
}

Input view_matrix(const Tensor& tensor, Dtype dtype) {
  return {tensor.const_data_ptr(), dtype,           tensor.size(0), tensor.size(1),
          tensor.stride(0),        tensor.stride(1)};
}

Input view_weight(const Tensor& weight, Dtype dtype) {
  require(weight.dim() == 2, "weight has shape ", weight.sizes(),
          ", expected (out_features, in_features)");
  return view_matrix(weight, dtype);
}

Input view_bias(const OptionalTensor& bias, int64_t outputs) {
  if (!bias || !bias->defined()) return {};
  const Dtype dtype = floating_dtype(*bias, "bias");
  require(bias->dim() == 1 && bias->size(0) == outputs, "bias has shape ", bias->sizes(),
          ", expected [", outputs, "]");
  return {bias->const_data_ptr(), dtype, 1, outputs, 0, bias->stride(0)};
}

Output view_output(const Tensor& y, int64_t columns) {
  return {y.mutable_data_ptr(), dtype_of(y.scalar_type()).value_or(Dtype::kFloat32), columns};
}

Tensor pack_into_tensor(const std::function<void(const Allocator&)>& pack) {
  Tensor packed;
  pack([&packed](int64_t rows, int64_t row_bytes) {
    packed = empty({rows, row_bytes}, at::kByte);
    return packed.mutable_data_ptr<uint8_t>();
  });
  return packed;
}

LinearTensors LinearTensors::floating(const Tensor& x, int64_t inputs, int64_t outputs) {
  return {x, floating_dtype(x, "x"), inputs, outputs, x.scalar_type()};
}

LinearTensors LinearTensors::quantized(const Tensor& x, int64_t inputs, int64_t outputs,
                                       at::ScalarType y_dtype) {
  if (x.scalar_type() != at::kByte) fail("x is ", dtype_name(x), ", expected uint8");
  return {x, Dtype::kUInt8, inputs, outputs, y_dtype};
}

LinearTensors::LinearTensors(const Tensor& input, Dtype dtype, int64_t inputs, int64_t outputs,
                             at::ScalarType y_dtype) {
  require(input.dim() >= 1 && input.size(-1) == inputs, "x has shape ", input.sizes(),
          ", expected a last dimension of ", inputs, ", the weight's in_features");
  at::DimVector shape(input.sizes());
  shape.back() = outputs;
  result = empty(shape, y_dtype);
  y = view_output(result, outputs);

  const int64_t rows = c10::multiply_integers(shape.begin(), shape.end() - 1);
  if (const std::optional<int64_t> row_stride = common_row_stride(input)) {
    x = {input.const_data_ptr(), dtype, rows, inputs, *row_stride, input.stride(-1)};
  } else {
    copy_ = input.contiguous();
    x = {copy_.const_data_ptr(), dtype, rows, inputs, inputs, 1};
  }
}

}  // namespace fakelowp::ops
