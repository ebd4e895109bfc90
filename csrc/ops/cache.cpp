// Adds positions to a cache of keys or values, without copying the earlier ones each time.
//
// The result is a view of a longer buffer. For each head of each sequence, that holds:
//
//     | out of the window |      past      | new | reserve |
//
// A view is extended in place if no other tensor can see what follows it: it ends where the
// buffer's contents end, or it is the only view left. Any other is copied to a new buffer. So the
// operator is as pure as `cat`. A buffer is half as long again as its first contents, so a position
// is copied about twice.
#include <atomic>
#include <cstring>

#include "ops/registration.h"
#include "ops/tensor_views.h"
#include "ops/torch_threads.h"

namespace fakelowp::ops {
namespace {

constexpr int64_t kMostCopiedByRow = 32;

// The storage owns this, and its deleter is what marks a storage as a cache's.
struct CacheBuffer {
  static void destroy(void* buffer) { delete static_cast<CacheBuffer*>(buffer); }

  Tensor whole;
  std::atomic<int64_t> end;  // of the positions that have been written
};

// Unlike a view from ATen, it does not keep the tensor that it came from alive.
Tensor view_of(c10::Storage storage, const Tensor& like, int64_t positions, Sizes strides,
               int64_t offset) {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(
      Sizes{like.size(0), like.size(1), positions, like.size(3)}, strides, offset);
  return view;
}

// `past` with the next positions in its buffer, if they are free.
Tensor with_reserve(const Tensor& past, int64_t count) {
  auto* buffer = past.storage().data_ptr().cast_context<CacheBuffer>(CacheBuffer::destroy);
  if (buffer == nullptr) return {};
  const Tensor& whole = buffer->whole;
  const int64_t size = whole.size(3);
  const bool has_all_heads = past.strides() == whole.strides() && past.size(0) == whole.size(0) &&
                             past.size(1) == whole.size(1) && past.size(3) == size &&
                             past.dtype() == whole.dtype() && past.storage_offset() % size == 0;
  const int64_t end = past.storage_offset() / size + past.size(2);
  if (!has_all_heads || end + count > whole.size(2)) return {};
  // The new view comes first, so that a thread which extends `past` at the same time counts it.
  Tensor y =
      view_of(past.storage(), past, past.size(2) + count, past.strides(), past.storage_offset());
  int64_t written = buffer->end;
  const bool is_free = written == end || past.storage().use_count() == 2;
  return is_free && buffer->end.compare_exchange_strong(written, end + count) ? y : Tensor();
}

Tensor in_new_buffer(const Tensor& past, int64_t count) {
  const int64_t end = past.size(2) + count;
  const Tensor whole = at::detail::empty_cpu(
      {past.size(0), past.size(1), end + end / 2, past.size(3)}, past.scalar_type());
  c10::DataPtr memory(whole.mutable_data_ptr(), new CacheBuffer{whole, end}, CacheBuffer::destroy,
                      at::kCPU);
  Tensor y =
      view_of(c10::Storage({}, whole.nbytes(), std::move(memory)), past, end, whole.strides(), 0);
  y.narrow(2, 0, past.size(2)).copy_(past);
  return y;
}

// For a few positions, ATen would take longer to set up its copy than this takes.
void copy_last_positions(const Tensor& source, int64_t from, const Tensor& target, int64_t to,
                         int64_t count) {
  const int64_t bytes = target.element_size();
  const auto place = [&](const Tensor& x, int64_t sequence, int64_t head, int64_t back) {
    return bytes * (sequence * x.stride(0) + head * x.stride(1) + (x.size(2) - back) * x.stride(2));
  };
  const auto* read = static_cast<const char*>(source.const_data_ptr());
  auto* written = static_cast<char*>(target.mutable_data_ptr());
  for (int64_t head = 0; head < target.size(1); ++head) {
    for (int64_t back = count; back > 0; --back) {
      std::memmove(written + place(target, to, head, back), read + place(source, from, head, back),
                   target.size(3) * bytes);
    }
  }
}

Tensor append(const Tensor& past, const Tensor& added) {
  return named("_append", [&] {
    if (past.dim() == 4 && added.dim() == 4) {
      require(past.size(0) == added.size(0), "the cache holds ", past.size(0),
              " sequence(s), but the input has ", added.size(0));
    }
    require(past.dim() == 4 && added.dim() == 4 && past.dtype() == added.dtype() &&
                past.sizes().slice(0, 2) == added.sizes().slice(0, 2) &&
                past.size(3) == added.size(3) && added.numel() > 0,
            "the cache is a ", dtype_name(past), " tensor of shape ", past.sizes(),
            ", which does not fit new positions of ", dtype_name(added), " and ", added.sizes());
    const ForkSafeAten fork_safe;
    const int64_t count = added.size(2);
    Tensor y = with_reserve(past, count);
    if (!y.defined()) y = in_new_buffer(past, count);
    if (count > kMostCopiedByRow || added.stride(3) != 1) {
      y.narrow(2, past.size(2), count).copy_(added);
    } else {
      for (int64_t i = 0; i < y.size(0); ++i) copy_last_positions(added, i, y, i, count);
    }
    return y;
  });
}

// The `length` positions that end `count` before the end of x. A sliding window reaches back into
// its buffer for them.
Tensor rewound(const Tensor& x, int64_t count, int64_t length) {
  return named("_rewound", [&] {
    require(x.dim() == 4 && x.numel() > 0, "the cache has shape ", x.sizes());
    const int64_t earlier = x.storage_offset() / std::max<int64_t>(x.stride(2), 1);
    require(count >= 0 && length >= 0 && length <= earlier + x.size(2) - count, "a cache of ",
            earlier + x.size(2), " positions cannot lose ", count, " and keep ", length);
    const int64_t offset = x.storage_offset() + (x.size(2) - count - length) * x.stride(2);
    return view_of(x.storage(), x, length, x.strides(), offset);
  });
}

// Gives each sequence the cache of its parent, which is its own parent. Two beams have most of
// their tokens in common, and only the positions after those are copied.
void follow_parents(at::TensorList caches, const Tensor& tokens, at::IntArrayRef parents) {
  named("_follow_parents", [&] {
    const int64_t rows = std::ssize(parents);
    const auto is_parent = [&](int64_t row) {
      return row >= 0 && row < rows && parents[row] == row;
    };
    const auto fits = [&](const Tensor& x) {
      return x.dim() == 4 && x.size(0) == rows && x.numel() > 0 && x.stride(3) == 1;
    };
    require(tokens.dim() == 2 && tokens.size(0) == rows && std::ranges::all_of(caches, fits),
            "the tokens and each cache need contiguous rows for ", rows, " sequences");
    require(std::ranges::all_of(parents, is_parent), "a parent has to be its own parent");
    const Tensor contiguous = as_int64(tokens, "tokens");
    const int64_t length = tokens.size(1);
    for (int64_t row = 0; row < rows; ++row) {
      if (parents[row] == row) continue;
      const int64_t* own = contiguous.const_data_ptr<int64_t>() + row * length;
      const int64_t* end = own + length;
      const int64_t count =
          end - std::mismatch(own, end, own + (parents[row] - row) * length).first;
      for (const Tensor& x : caches) {
        copy_last_positions(x, parents[row], x, row, std::min(count, x.size(2)));
      }
    }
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
  declare(library, "_rewound(Tensor(a) x, int count, int length) -> Tensor(a)",
          cpp_function<rewound>());
  library.def("_without_reserve(Tensor(a) x) -> Tensor(a)", without_reserve);
  declare(library, "_follow_parents(Tensor(a!)[] caches, Tensor tokens, int[] parents) -> ()",
          cpp_function<follow_parents>());
  // The result may share memory with `past`, which autograd's usual fallback would not allow.
  constexpr const char* kSchema = "_append(Tensor past, Tensor added) -> Tensor";
  declare(library, kSchema, cpp_function<append>());
  implement_for(library, kSchema, c10::DispatchKey::Autograd,
                torch::CppFunction::makeFromBoxedFunction<run_below_autograd>());
}

}  // namespace fakelowp::ops
