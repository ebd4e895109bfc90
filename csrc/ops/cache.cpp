// Adds positions to a cache of keys or values, without copying the earlier ones each time.
//
// The result is a view of a longer buffer. For each head of each sequence, that holds:
//
//     | out of the window |      past      | new | reserve |
//
// A view that ends where the buffer's contents end is extended in place. Any other is copied to a
// new buffer. So nothing that was ever in a view is overwritten, and the operator is as pure as
// `cat`. A buffer is half as long again as its first contents, so a position is copied about twice.
#include <atomic>
#include <cstring>

#include "ops/registration.h"
#include "ops/tensor_views.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

// The storage owns this, and its deleter is what marks a storage as a cache's.
struct CacheBuffer {
  static void destroy(void* buffer) { delete static_cast<CacheBuffer*>(buffer); }

  Tensor whole;
  std::atomic<int64_t> end;  // of the positions that have been written
};

Tensor longer_view(const Tensor& view, int64_t positions) {
  return view.as_strided({view.size(0), view.size(1), positions, view.size(3)}, view.strides());
}

// Takes the next positions after `past` in its buffer, if they are free.
bool take_reserve(const Tensor& past, int64_t count) {
  auto* buffer = past.storage().data_ptr().cast_context<CacheBuffer>(CacheBuffer::destroy);
  if (buffer == nullptr) return false;
  const Tensor& whole = buffer->whole;
  const int64_t size = whole.size(3);
  const bool has_all_heads = past.strides() == whole.strides() && past.size(0) == whole.size(0) &&
                             past.size(1) == whole.size(1) && past.size(3) == size &&
                             past.dtype() == whole.dtype() && past.storage_offset() % size == 0;
  int64_t end = past.storage_offset() / size + past.size(2);
  return has_all_heads && end + count <= whole.size(2) &&
         buffer->end.compare_exchange_strong(end, end + count);
}

Tensor in_new_buffer(const Tensor& past, int64_t count) {
  const int64_t end = past.size(2) + count;
  const Tensor whole = at::detail::empty_cpu(
      {past.size(0), past.size(1), end + end / 2, past.size(3)}, past.scalar_type());
  c10::DataPtr memory(whole.mutable_data_ptr(), new CacheBuffer{whole, end}, CacheBuffer::destroy,
                      at::kCPU);
  const Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage({}, whole.nbytes(), std::move(memory)),
      c10::DispatchKeySet(c10::DispatchKey::CPU), whole.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(past.sizes(), whole.strides());
  return view.copy_(past);
}

Tensor append(const Tensor& past, const Tensor& added) {
  return named("_append", [&] {
    require(past.dim() == 4 && added.dim() == 4 && past.dtype() == added.dtype() &&
                past.sizes().slice(0, 2) == added.sizes().slice(0, 2) &&
                past.size(3) == added.size(3) && added.numel() > 0,
            "the cache is a ", dtype_name(past), " tensor of shape ", past.sizes(),
            ", which does not fit new positions of ", dtype_name(added), " and ", added.sizes());
    const ForkSafeAten fork_safe;
    const int64_t count = added.size(2);
    Tensor y = longer_view(take_reserve(past, count) ? past : in_new_buffer(past, count),
                           past.size(2) + count);
    if (count > 1 || added.stride(3) != 1) {
      y.narrow(2, past.size(2), count).copy_(added);
      return y;
    }
    // For one token, ATen would take longer to set up its copy than this takes.
    const int64_t bytes = y.element_size();
    for (int64_t i = 0; i < y.size(0) * y.size(1); ++i) {
      const int64_t source = i / y.size(1) * added.stride(0) + i % y.size(1) * added.stride(1);
      const int64_t target = i * y.stride(1) + past.size(2) * y.size(3);
      std::memcpy(static_cast<char*>(y.mutable_data_ptr()) + target * bytes,
                  static_cast<const char*>(added.const_data_ptr()) + source * bytes,
                  y.size(3) * bytes);
    }
    return y;
  });
}

Tensor without_reserve(const Tensor& x) {
  const ForkSafeAten fork_safe;
  const bool has_reserve =
      x.has_storage() && x.storage().data_ptr().get_deleter() == CacheBuffer::destroy;
  return has_reserve ? x.clone(at::MemoryFormat::Contiguous) : x.contiguous();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fakelowp, library) {
  library.def("_without_reserve(Tensor(a) x) -> Tensor(a)", without_reserve);
  // The result may share memory with `past`, which autograd's usual fallback would not allow.
  constexpr const char* kSchema = "_append(Tensor past, Tensor added) -> Tensor";
  declare(library, kSchema, cpp_function<append>());
  implement_for(library, kSchema, c10::DispatchKey::Autograd,
                torch::CppFunction::makeFromBoxedFunction<run_below_autograd>());
}

}  // namespace fakelowp::ops
