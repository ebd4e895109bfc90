// Operators that look at a packed weight of any kind, or at the library itself.

#include <iomanip>
#include <sstream>

#include "format/any_weight.h"
#include "kernels/kernel_set.h"
#include "ops/registration.h"
#include "ops/tensor_views.h"
#include "ops/torch_threads.h"
#include "runtime/fingerprint.h"

namespace fakelowp::ops {
namespace {

template <typename T>
Tensor to_tensor(const std::vector<T>& values, at::IntArrayRef shape) {
  Tensor tensor = empty(shape, c10::CppTypeToScalarType<T>::value);
  std::copy(values.begin(), values.end(), tensor.mutable_data_ptr<T>());
  return tensor;
}

Tensor unpack_op(const Tensor& packed) {
  return named("unpack", [&] {
    const WeightShape shape = shape_of(view_packed(packed));
    Tensor weight = empty({shape.rows, shape.columns}, at::kFloat);
    unpack(view_packed(packed), weight.mutable_data_ptr<float>());
    return weight;
  });
}

std::tuple<Tensor, Tensor, Tensor> unpack_quantized_op(const Tensor& packed) {
  return named("unpack_quantized", [&] {
    const QuantizedWeight weight = unpack_quantized(view_packed(packed));
    return std::tuple(to_tensor(weight.values, {weight.outputs, weight.inputs}),
                      to_tensor(weight.scales, {weight.outputs}),
                      to_tensor(weight.zero_points, {weight.outputs}));
  });
}

// Writes a Property's value as JSON. Its text is a plain name, so none needs escaping.
struct JsonWriter {
  std::ostream& out;

  void operator()(bool value) const { out << (value ? "true" : "false"); }
  void operator()(int64_t value) const { out << std::to_string(value); }
  void operator()(std::string_view value) const { out << std::quoted(value); }
  void operator()(const std::vector<int64_t>& values) const { list('[', values, ']'); }
  void operator()(const Properties& properties) const { list('{', properties, '}'); }
  void operator()(const Property& property) const {
    out << std::quoted(property.name) << ": ";
    std::visit(*this, property.value);
  }

  template <typename Item>
  void list(char open, const std::vector<Item>& items, char close) const {
    out << open;
    for (const Item& item : items) {
      if (&item != items.data()) out << ", ";
      (*this)(item);
    }
    out << close;
  }
};

std::string describe_op(const Tensor& packed, bool verify) {
  return named("describe", [&] {
    std::ostringstream json;
    JsonWriter{json}(describe(view_packed(packed)));
    if (verify) check_checksum(view_packed(packed));
    return json.str();
  });
}

int64_t fingerprint_op(const Tensor& x) {
  const ForkSafeAten fork_safe;
  const Tensor dense = x.is_non_overlapping_and_dense() ? x : x.contiguous();
  const std::span bytes(static_cast<const uint8_t*>(dense.const_data_ptr()), dense.nbytes());
  return static_cast<int64_t>(fingerprint(torch_threads(), bytes));
}

std::string isa() {
  return named("isa", [] { return active_kernel_set().name; });
}

void use_isa(std::string_view name) {
  named("isa", [&] { use_kernel_set(name); });
}

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const KernelSet& set : available_kernel_sets()) names.emplace_back(set.name);
  return names;
}

}  // namespace

TORCH_LIBRARY(fakelowp, library) {
  define<unpack_op>(library, "unpack(Tensor packed) -> Tensor");
  define<unpack_quantized_op>(
      library,
      "unpack_quantized(Tensor packed) -> (Tensor values, Tensor scale, Tensor zero_point)");
  define<describe_op>(library, "_describe(Tensor packed, bool verify) -> str");
  define<fingerprint_op>(library, "_fingerprint(Tensor x) -> int");
  library.def("_isa() -> str", isa);
  library.def("_use_isa(str name) -> ()", use_isa);
  library.def("_available_isas() -> str[]", available_isas);
}

}  // namespace fakelowp::ops
