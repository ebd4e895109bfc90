// The kernels that store results, compiled for the set that includes this.
#pragma once

#include <cstdint>

#include "kernels/generic/store.h"
#include "kernels/kernel_set.h"

namespace fakelowp {
namespace {

inline StoreKernels store_kernels() {
  return {
      .narrow = {correct<uint32_t>, store_integers<uint32_t>},
      .wide = {correct<double>, store_integers<double>},
      .add_to_wide = add_to_wide,
      .store_floats = store_floats,
      .finish = finish,
      .add_multiple = add_float_multiple,
  };
}

}  // namespace
}  // namespace fakelowp
