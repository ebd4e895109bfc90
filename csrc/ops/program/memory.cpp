#include "ops/program/memory.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <utility>

#include "runtime/huge_pages.h"

namespace fakelowp::ops::program {
namespace {

constexpr size_t kMostKeptBytes = 32 << 20;

thread_local std::vector<c10::Storage> kept_storages;
thread_local Slots* current_slots = nullptr;
thread_local std::span<const int64_t> next_slots;

bool are_too_large(const std::vector<c10::Storage>& storages) {
  size_t bytes = 0;
  for (const c10::Storage& storage : storages) bytes += storage ? storage.nbytes() : 0;
  return bytes > kMostKeptBytes;
}

}  // namespace

Slots::Slots() : storages_(std::exchange(kept_storages, {})) {}

Slots::~Slots() {
  if (!are_too_large(storages_)) kept_storages = std::move(storages_);
}

void Slots::trim() {
  if (!are_too_large(storages_)) return;
  for (c10::Storage& storage : storages_) {
    if (storage.unique()) storage = {};
  }
}

c10::Storage Slots::take(int64_t slot, size_t bytes, const at::Tensor& donor) {
  if (slot >= std::ssize(storages_)) storages_.resize(slot + 1);
  c10::Storage& storage = storages_[slot];
  const bool is_donated = storage && donor.defined() && donor.storage().is_alias_of(storage);
  if (is_donated && storage.use_count() == 2) return storage;
#ifdef FAKELOWP_SANITIZING
  storage = {};  // so that a sanitizer sees each result's true end
#endif
  // An operator may have returned its operand without saying so, and then that is still in use.
  if (!storage || !storage.unique() || storage.nbytes() < bytes) {
    storage = {};
    storage = c10::Storage({}, bytes, c10::GetCPUAllocator(), /*resizable=*/true);
    ask_for_huge_pages(static_cast<uint8_t*>(storage.mutable_data()), static_cast<int64_t>(bytes));
  }
  return storage;
}

ResultsInSlots::ResultsInSlots(Slots& slots, std::span<const int64_t> numbers) {
  current_slots = &slots;
  next_slots = numbers;
}

ResultsInSlots::~ResultsInSlots() { next_slots = {}; }

at::Tensor planned_tensor(at::IntArrayRef shape, at::ScalarType dtype, const at::Tensor& donor) {
  if (next_slots.empty()) return {};
  const int64_t slot = std::exchange(next_slots, next_slots.subspan(1)).front();
  if (slot == kNoSlot) {
    current_slots->trim();
    return {};
  }
  const size_t bytes = at::detail::computeStorageNbytesContiguous(shape, c10::elementSize(dtype));
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      current_slots->take(slot, bytes, donor), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

}  // namespace fakelowp::ops::program
