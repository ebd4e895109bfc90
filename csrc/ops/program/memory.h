// The memory of a program's intermediate results.
//
// The plan is made once, in Python: it gives each such result a slot, which results share if they
// are never alive together. Only the slots' sizes depend on the call.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

namespace fakelowp::ops::program {

// For a result that may outlive the call.
constexpr int64_t kNoSlot = -1;

// One call's slots. A thread keeps them for its next call, unless they are large.
class Slots {
 public:
  Slots();
  ~Slots();
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;

  c10::Storage take(int64_t slot, size_t bytes, const at::Tensor& donor);
  // Frees those that hold no result, if together they are too large to be kept anyway.
  void trim();

 private:
  std::vector<c10::Storage> storages_;
};

// While this lives, our operators on this thread put their results in these slots, in order.
class ResultsInSlots {
 public:
  ResultsInSlots(Slots& slots, std::span<const int64_t> numbers);
  ~ResultsInSlots();
  ResultsInSlots(const ResultsInSlots&) = delete;
  ResultsInSlots& operator=(const ResultsInSlots&) = delete;
};

// A contiguous tensor in the next of those slots. It is undefined if there is none. `donor` is an
// operand that the result may overwrite, if the plan gives them one slot.
at::Tensor planned_tensor(at::IntArrayRef shape, at::ScalarType dtype,
                          const at::Tensor& donor = {});

}  // namespace fakelowp::ops::program
