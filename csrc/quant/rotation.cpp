#include "quant/rotation.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iterator>
#include <limits>

#include "base/error.h"
#include "base/float_environment.h"
#include "base/narrow_float.h"
#include "base/unaligned.h"
#include "base/wide_vectors.h"
#include "quant/float_rows.h"
#include "runtime/partition.h"
#include "runtime/scratch.h"

namespace fakelowp {
namespace {

// A column's spread is its variance, plus this share of its squared mean. Without that share, a
// constant column would seem tiny, and balancing would blow it up.
constexpr double kShareOfMean = 0x1p-12;
// So no input is balanced by more than 256 either way.
constexpr double kMostSpreadRatio = 0x1p32;
// A row may count in the balance as at most this many times one at the lower quartile of sizes.
constexpr double kMostRowWeight = 4;
// This coarsens the scales of bell-shaped rows by 1 to 3% on average.
constexpr double kLargestOctetNorm = 192;

template <typename Visit>
void for_each_run(int64_t count, const Visit& visit) {
  for (int64_t k = 0; k < count;) {
    const auto fits = static_cast<int64_t>(std::bit_floor<uint64_t>(count - k));
    const Range run{k, k + std::min(fits, kLongestRun)};
    visit(run);
    k = run.end;
  }
}

// With its distance fixed, the compiler vectorizes each butterfly.
template <int64_t kDistance = 1, typename T>
void multiply_by_hadamard(T* run, int64_t length) {
  for (T* low = run; low < run + length; low += 2 * kDistance) {
    for (int64_t i = 0; i < kDistance; ++i) {
      const T first = low[i];
      const T second = low[i + kDistance];
      low[i] = static_cast<T>(first + second);
      low[i + kDistance] = static_cast<T>(first - second);
    }
  }
  if constexpr (2 * kDistance < kLongestRun) {
    if (2 * kDistance < length) multiply_by_hadamard<2 * kDistance>(run, length);
  }
}

// The top bit of a hash of k.
bool is_negated(uint32_t k) {
  uint32_t hash = (k + 1) * 0x9E3779B1U;
  hash = (hash ^ hash >> 15) * 0x85EBCA77U;
  return (hash ^ hash >> 13) * 0xC2B2AE3DU >> 31 != 0;
}

// What to multiply each row by, so that a few huge ones do not set the balance for all.
std::vector<double> row_dampers(const Threads& threads, const Input& weight) {
  std::vector<double> sizes(weight.rows);
  for_each_row(threads, weight, [&](int64_t output, std::span<const float> row) {
    sizes[output] = float_of(largest_magnitude_bits(row.data(), weight.columns));
  });
  std::vector<double> ranked;
  std::ranges::copy_if(sizes, std::back_inserter(ranked), [](double size) { return size > 0; });
  std::ranges::sort(ranked);
  const double most = ranked.empty() ? 0 : kMostRowWeight * ranked[(ranked.size() - 1) / 4];
  for (double& size : sizes) size = size > most ? most / size : 1;
  return sizes;
}

struct Column {
  double mean;
  double spread;
};

// Each column is summed from its first row to its last, whatever the threads.
std::vector<Column> measure_columns(const Threads& threads, const Input& weight) {
  constexpr int64_t kWidth = 256;
  const auto outputs = static_cast<double>(std::max<int64_t>(weight.rows, 1));
  const std::vector<double> dampers = row_dampers(threads, weight);
  std::vector<Column> measures(weight.columns);
  run_ranges(threads, weight.columns, 16, 2 * outputs, [&](Range part) {
    std::vector<float> floats(kRowsReadTogether * kWidth);
    for (const Range columns : Pieces{part, kWidth}) {
      std::array<double, kWidth> sums{};
      std::array<double, kWidth> squares{};
      for (const Range rows : Pieces{{0, weight.rows}, kRowsReadTogether}) {
        read_floats(weight, rows, columns, floats.data(), kWidth);
        on_wide_vectors([&] {
          for (int64_t row = 0; row < rows.size(); ++row) {
            for (int64_t k = 0; k < columns.size(); ++k) {
              const double value = floats[row * kWidth + k] * dampers[rows.begin + row];
              sums[k] += value;
              squares[k] += value * value;
            }
          }
        });
      }
      for (int64_t k = 0; k < columns.size(); ++k) {
        const double mean = sums[k] / outputs;
        measures[columns.begin + k] = {mean,
                                       squares[k] / outputs - (1 - kShareOfMean) * (mean * mean)};
      }
    }
  });
  return measures;
}

template <typename Sum, typename T>
Sum largest_octet_square_in(std::span<const T> row) {
  Sum largest = 0;
  for (const T* span = row.data(); span < row.data() + row.size(); span += kOctetSpan) {
    std::array<Sum, 4> sums{};  // for each place in a quad
    for (int k = 0; k < kOctetSpan; ++k) sums[k % 4] += span[k] * span[k];
    largest = std::max({largest, sums[0] + sums[1], sums[2] + sums[3]});
  }
  return largest;
}

float scale_of(std::span<const double> row) {
  int64_t largest_bits = 0;  // as integers, which vectorizes
  for (const double value : row) {
    largest_bits = std::max(largest_bits, std::bit_cast<int64_t>(std::abs(value)));
  }
  if (largest_bits == 0) return 1;
  const auto largest = std::bit_cast<double>(largest_bits);
  const double norm = std::sqrt(largest_octet_square_in<double>(row));
  // In coarse steps, so that a row that was unpacked gets the same scale and values again.
  double peak = 127;
  while (norm * peak > kLargestOctetNorm * largest) peak -= 4;
  const double scale = largest / peak;
  using Limits = std::numeric_limits<float>;
  return static_cast<float>(std::clamp<double>(scale, Limits::denorm_min(), Limits::max()));
}

void round_row(std::span<const double> row, float scale, int8_t* values) {
  constexpr double kShift = 0x1.8p52;  // adding it rounds to an integer, ties to even
  const double gain = 1.0 / scale;
  for (const double value : row) {
    // Only a scale at the edge of float32's range needs the clamp.
    const auto level = static_cast<int32_t>((value * gain + kShift) - kShift);
    *values++ = static_cast<int8_t>(std::clamp(level, -127, 127));
  }
}

}  // namespace

std::vector<float> factors_for(const Threads& threads, const Input& weight) {
  const IeeeArithmetic ieee;
  const std::vector<Column> columns = measure_columns(threads, weight);
  double total = 0;
  for (int64_t k = 0; k < weight.columns; ++k) {
    require(std::isfinite(columns[k].spread), "weight holds NaN or inf in column ", k,
            ", which integers cannot represent");
    total += columns[k].spread;
  }
  const double usual = total / static_cast<double>(weight.columns);
  std::vector<float> factors(round_up(weight.columns, kShortestRun));
  for_each_run(std::ssize(factors), [&](Range run) {
    for (int64_t k = run.begin; k < run.end; ++k) {
      const double ratio = k < weight.columns && usual > 0 ? columns[k].spread / usual : 1;
      const double bounded = std::clamp(ratio, 1 / kMostSpreadRatio, kMostSpreadRatio);
      const double size = std::sqrt(std::sqrt(bounded) / static_cast<double>(run.size()));
      factors[k] = static_cast<float>(is_negated(k) ? -size : size);
    }
  });
  return factors;
}

std::vector<float> mean_row(const Threads& threads, const Input& weight) {
  std::vector<float> row;
  std::ranges::transform(measure_columns(threads, weight), std::back_inserter(row),
                         [](const Column& column) { return static_cast<float>(column.mean); });
  return row;
}

void rotate(std::span<double> row) {
  for_each_run(std::ssize(row),
               [&](Range run) { multiply_by_hadamard(&row[run.begin], run.size()); });
}

// In doubles, so that no weight is too large or too small to rotate.
void for_each_rotated_row(const Threads& threads, const Input& weight,
                          std::span<const float> factors,
                          const std::function<void(int64_t, std::span<const double>)>& visit,
                          int64_t taps) {
  const IeeeArithmetic ieee;
  const int64_t depth = std::ssize(factors);
  std::vector<double> inverses(depth);
  for_each_run(depth, [&](Range run) {
    for (int64_t k = run.begin; k < run.end; ++k) {
      inverses[k] = 1 / (factors[k] * static_cast<double>(run.size()));
    }
  });
  for_each_row(threads, weight, [&](int64_t output, std::span<const float> row) {
    require(largest_magnitude_bits(row.data(), weight.columns) < bits_of(INFINITY),
            "weight holds NaN or inf, which integers cannot represent");
    Scratch scratch;
    const std::span rotated(scratch.take<double>(taps * depth), taps * depth);
    const int64_t inputs = weight.columns / taps;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const std::span part = rotated.subspan(tap * depth, depth);
      for (int64_t k = 0; k < inputs; ++k) part[k] = row[tap * inputs + k] * inverses[k];
      std::fill(part.begin() + inputs, part.end(), 0);
      rotate(part);
    }
    visit(output, rotated);
  });
}

float quantize_rotated_row(std::span<const double> row, int8_t* values) {
  return on_wide_vectors([&] {
    const float scale = scale_of(row);
    round_row(row, scale, values);
    return scale;
  });
}

QuantizedWeight quantize_rotated(const Threads& threads, const Input& weight,
                                 std::span<const float> factors, int64_t taps) {
  QuantizedWeight quantized(weight.rows, taps * std::ssize(factors));
  const auto quantize_row = [&](int64_t output, std::span<const double> row) {
    quantized.scales[output] = quantize_rotated_row(row, quantized.row(output));
  };
  for_each_rotated_row(threads, weight, factors, quantize_row, taps);
  return quantized;
}

uint32_t largest_octet_square(const Threads& threads, const QuantizedWeight& weight) {
  std::vector<uint32_t> squares(weight.outputs + 1);
  run_ranges(threads, weight.outputs, 1, static_cast<double>(weight.inputs), [&](Range part) {
    for (int64_t output = part.begin; output < part.end; ++output) {
      squares[output] = on_wide_vectors([&] {
        return largest_octet_square_in<int32_t>(std::span(weight.row(output), weight.inputs));
      });
    }
  });
  return std::ranges::max(squares);
}

void unrotate(std::span<const int8_t> values, float scale, const uint8_t* factors, int64_t inputs,
              float* row) {
  const auto unrotate_run = [=](Range run) {
    std::array<int16_t, kLongestRun> sums;  // exact: 128 values of 8 bits
    std::copy_n(&values[run.begin], run.size(), sums.begin());
    multiply_by_hadamard(sums.data(), run.size());
    for (int64_t k = run.begin; k < std::min(run.end, inputs); ++k) {
      row[k] = static_cast<float>(sums[k - run.begin]) * read<float>(factors + 4 * k) * scale;
    }
  };
  on_wide_vectors([&] { for_each_run(std::ssize(values), unrotate_run); });
}

}  // namespace fakelowp
