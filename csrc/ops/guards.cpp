// Guards the memory of the tensors that stand for a packed weight. Python has no way to do that.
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

// TorchScript has no tensor subclasses, so a scripted model gets an unpacked copy of a weight. A
// write to that copy could not reach the layer, and has to fail.
at::Tensor read_only_copy_op(const at::Tensor& weight) {
  at::Tensor copy = weight.clone();
  forbid_writes(*copy.storage().unsafeGetStorageImpl());
  return copy;
}

// A view of a packed weight has no memory. `other.data = view` hands that to a plain tensor, whose
// next use would read from a null pointer.
void forbid_access_op(const at::Tensor& view) {
  view.storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      "a packed weight has no float memory to share; take its clone(), or copy_ from it");
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  // The result is declared to alias anything, or TorchScript would drop a write as dead code.
  library.def("_read_only_copy(Tensor weight) -> Tensor(*)", read_only_copy_op);
}

// It computes nothing, so it is kept apart from the operators that a profile should count.
TORCH_LIBRARY_FRAGMENT(fakelowp_views, library) {
  library.def("forbid_access(Tensor view) -> ()", forbid_access_op);
}

}  // namespace fakelowp::ops
