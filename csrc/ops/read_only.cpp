// TorchScript has no tensor subclasses, so a scripted model gets an unpacked copy of a weight. A
// write to that copy could not reach the layer, and has to fail.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace fakelowp::ops {
namespace {

void refuse_write(c10::StorageImpl* /*storage*/) {
  TORCH_CHECK(false,
              "a scripted model cannot write to a packed weight; write to it before scripting, or "
              "exclude the layer from convert");
}

// A template, so that only the branch that this torch has is compiled.
template <typename Storage>
void forbid_writes(Storage& storage) {
  if constexpr (requires { storage.set_materializer(refuse_write); }) {
    storage.set_materializer(refuse_write);
  } else {
    storage.set_throw_on_mutable_data_ptr();
  }
}

at::Tensor read_only_copy_op(const at::Tensor& weight) {
  at::Tensor copy = weight.clone();
  forbid_writes(*copy.storage().unsafeGetStorageImpl());
  return copy;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  // The result is declared to alias anything, or TorchScript would drop a write as dead code.
  library.def("_read_only_copy(Tensor weight) -> Tensor(*)", read_only_copy_op);
}

}  // namespace fakelowp::ops
