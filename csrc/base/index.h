#pragma once

#include <algorithm>
#include <cstdint>

namespace fakelowp {

// The limit on K and on N. Under it, a row's sum of int8 weights fits 32 bits and every integer
// dot product is exact in a double.
constexpr int64_t kMaxFeatures = int64_t{1} << 24;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_down(int64_t value, int64_t multiple) {
  return value / multiple * multiple;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr bool operator==(const Range&) const = default;
  constexpr int64_t size() const { return end - begin; }
  constexpr Range minus(int64_t origin) const { return {begin - origin, end - origin}; }
  constexpr Range clipped_to(Range other) const {
    const int64_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }
};

// `for (Range piece : Pieces{range, 64})` visits `range` in pieces of at most 64.
struct Pieces {
  Range rest;
  int64_t step = 1;

  struct End {};
  constexpr Pieces begin() const { return *this; }
  static constexpr End end() { return {}; }
  constexpr bool operator!=(End /*end*/) const { return rest.begin < rest.end; }
  constexpr void operator++() { rest.begin += step; }
  constexpr Range operator*() const { return {rest.begin, std::min(rest.begin + step, rest.end)}; }
};

// Pieces of at most `limit` (a multiple of `multiple`), sized so that the last is not a sliver.
constexpr Pieces even_pieces(Range range, int64_t limit, int64_t multiple) {
  if (range.size() <= limit) return {range, limit};
  return {range, round_up(ceil_div(range.size(), ceil_div(range.size(), limit)), multiple)};
}

}  // namespace fakelowp
