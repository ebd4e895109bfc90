#include "drivers/attention_mask.h"

#include <cmath>
#include <cstring>

#include "base/narrow_float.h"
#include "base/wide_vectors.h"

namespace fakelowp {
namespace {

bool hides(const Input& mask_row, int64_t key) {
  if (mask_row.dtype == Dtype::kUInt8)
    return *static_cast<const uint8_t*>(mask_row.address(0, key)) == 0;
  float value = 0;
  read_floats(mask_row, {0, 1}, {key, key + 1}, &value, 0);
  return value <= kHiddenByMask;
}

// Null unless the row is booleans that lie side by side, as nearly every mask is.
const uint8_t* flags_of(const Input& mask_row) {
  const bool is_usual = mask_row.dtype == Dtype::kUInt8 && mask_row.column_stride == 1;
  return is_usual ? static_cast<const uint8_t*>(mask_row.address(0, 0)) : nullptr;
}

// By its bits, which lets the loops below vectorize.
float unless_hidden(bool is_hidden, float score) {
  return float_of(select_bits(is_hidden, bits_of(-INFINITY), bits_of(score)));
}

}  // namespace

Range without_hidden_ends(const Input& mask_row, Range keys) {
  if (const uint8_t* flags = flags_of(mask_row)) {
    constexpr uint8_t kNone[16] = {};
    constexpr int64_t kStep = sizeof kNone;
    const auto hides_all = [&](int64_t key) { return std::memcmp(flags + key, kNone, kStep) == 0; };
    while (keys.size() >= kStep && hides_all(keys.end - kStep)) keys.end -= kStep;
    while (keys.size() >= kStep && hides_all(keys.begin)) keys.begin += kStep;
  }
  while (keys.size() > 0 && hides(mask_row, keys.end - 1)) --keys.end;
  while (keys.size() > 0 && hides(mask_row, keys.begin)) ++keys.begin;
  return keys;
}

void apply_mask(const Input& mask_row, Range keys, float* scores, float* buffer) {
  const uint8_t* flags = flags_of(mask_row);
  if (flags != nullptr && std::memchr(flags + keys.begin, 0, keys.size()) == nullptr) return;
  read_floats(mask_row, {0, 1}, keys, buffer, 0);
  const int64_t count = keys.size();
  if (mask_row.dtype == Dtype::kUInt8) {
    for (int64_t i = 0; i < count; ++i) scores[i] = unless_hidden(buffer[i] == 0, scores[i]);
    return;
  }
  on_wide_vectors([=] {
    for (int64_t i = 0; i < count; ++i) {
      scores[i] = unless_hidden(buffer[i] <= kHiddenByMask, scores[i] + buffer[i] * kLog2OfE);
    }
  });
}

}  // namespace fakelowp
