// Packed weights are used in place, at any address, so every access to one goes through memcpy.
#pragma once

#include <cstdint>
#include <cstring>

namespace fakelowp {

template <typename T>
T read(const void* source) {
  T value;
  std::memcpy(static_cast<void*>(&value), source, sizeof value);
  return value;
}

template <typename T>
void write(void* target, const T& value) {
  std::memcpy(target, &value, sizeof value);
}

template <typename T>
struct UnalignedArray {
  uint8_t* bytes = nullptr;

  uint8_t* address(int64_t index) const { return bytes + index * int64_t{sizeof(T)}; }
  // An absent array stays absent.
  UnalignedArray from(int64_t index) const { return {bytes == nullptr ? nullptr : address(index)}; }
  T operator[](int64_t index) const { return read<T>(address(index)); }
  void set(int64_t index, T value) const { write(address(index), value); }
};

}  // namespace fakelowp
