#include "drivers/pooling.h"

#include "runtime/partition.h"

namespace fakelowp {

void average_pixels(const Cpu& cpu, const Images& x, const Output& y) {
  const int64_t channels = x.first.columns;
  run_jobs(cpu.threads, x.count, static_cast<double>(x.first.rows * channels) / 8,
           [&](int64_t image) {
             Scratch scratch;
             const Sheet<const float> pixels =
                 read_pixels({cpu.kernels, {}}, x, {image, image + 1}, scratch);
             auto* sums = scratch.take<float>(channels);
             std::fill_n(sums, channels, 0.0F);
             for (int64_t pixel = 0; pixel < pixels.rows; ++pixel) {
               cpu.kernels.store.add_multiple(sums, 1, pixels.row(pixel), channels, sums);
             }
             for (int64_t channel = 0; channel < channels; ++channel)
               sums[channel] /= static_cast<float>(pixels.rows);
             write_floats(sums, 0, {image, image + 1}, {0, channels}, y);
           });
}

}  // namespace fakelowp
