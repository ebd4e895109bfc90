// The dense int8 driver. A task quantizes a block of rows once, which then stays in L2 while the
// weights stream past it, a few panels at a time.
#include "linear/integer_results.h"

namespace fakelowp {
namespace {

constexpr int64_t kRowBlockBytes = 384 << 10;
constexpr int64_t kMostBlockRows = 22 * kRowMultiple;
constexpr int64_t kTileRows = 2 * kRowMultiple;
constexpr int64_t kTilePanels = 4;
constexpr int64_t kThinRows = 5;  // under the height of any two-panel register tile
static_assert(kTileRows <= kOutlierTileRows);

int64_t block_rows_for(const Int8Weight& weight, const IntegerCall& call) {
  const int64_t row_bytes =
      weight.groups * QuantizedRows::slice_bytes(row_form(call), weight.group_inputs) + 64;
  return std::clamp(kRowBlockBytes / row_bytes / kRowMultiple * kRowMultiple, kRowMultiple,
                    kMostBlockRows);
}

class Int8Task {
 public:
  Int8Task(const KernelSet& kernels, const Int8Weight& weight, const IntegerCall& call,
           int64_t block_rows)
      : kernels_(kernels),
        weight_(weight),
        call_(call),
        wide_(!sums_fit_32_bits(call, weight.fields.largest_row_norm)),
        x_(kernels, call,
           {.capacity = block_rows,
            .groups = weight.groups,
            .with_sums = weight.fields.asymmetric != 0},
           scratch_),
        results_(kernels, call, weight.tables,
                 {.rows = kTileRows, .columns = kTilePanels * kPanelWidth, .wide = wide_},
                 scratch_),
        retiled_(
            scratch_.take<int8_t>(weight.is_native() ? 0 : kTilePanels * weight.panel_bytes())),
        transposed_(scratch_.take<int16_t>(has_outliers()
                                               ? ceil_div(block_rows, kTileRows) *
                                                     (weight.inputs + 1) * kOutlierTileRows
                                               : 0)) {}

  // Panels are counted across groups.
  void run(Range rows, Range panels) {
    x_.load(rows);
    if (has_outliers()) transpose_for_outliers(rows.size());
    // When K is cut into runs, narrow tiles keep the weights in the order that prefetching expects.
    const int64_t width = !wide_                     ? kTilePanels
                          : rows.size() <= kThinRows ? 1
                                                     : kernels_.band_panels;
    const int64_t per_group = weight_.group_panels;
    for (int64_t group = panels.begin / per_group; group * per_group < panels.end; ++group) {
      const Range in_group = panels.clipped_to({group * per_group, (group + 1) * per_group});
      for (const Range tile_panels : Pieces{in_group, width}) run_panels(rows, group, tile_panels);
    }
  }

 private:
  bool has_outliers() const { return weight_.fields.outlier_count > 0; }

  void run_panels(Range rows, int64_t group, Range panels) {
    const int64_t group_start = group * weight_.group_outputs;
    const int64_t first = group_start + (panels.begin - group * weight_.group_panels) * kPanelWidth;
    results_.select_outputs({first, std::min(first + panels.size() * kPanelWidth,
                                             group_start + weight_.group_outputs)});
    Int8Block block{};
    block.x_stride = x_.stride();
    block.weights = native_panels(panels);
    block.band_sums = weight_.band_sums.address(panels.begin * weight_.band_sums_per_panel());
    block.pairings = weight_.pairings.address(panels.begin * weight_.bands);
    block.bands = weight_.bands;
    block.spill = std::min(call_.spill, kMaxFeatures);
    for (const Range tile_rows : Pieces{rows, kTileRows}) {
      const int64_t first_row = tile_rows.begin - rows.begin;
      block.x = x_.slice(first_row, group);
      block.sums = results_.start(tile_rows.size());
      multiply(block);
      if (has_outliers()) add_outliers(first, outlier_tile(first_row, group), block.sums);
      results_.finish(x_, first_row, tile_rows,
                      weight_.fields.asymmetric != 0 ? x_.sums(group) + first_row : nullptr);
    }
  }

  const uint8_t* native_panels(Range panels) {
    if (weight_.is_native()) return weight_.values.address(panels.begin * weight_.panel_bytes());
    weight_.copy_panels(panels, retiled_);
    return reinterpret_cast<const uint8_t*>(retiled_);
  }

  // How many products can be summed in 32 bits.
  int64_t safe_depth() const {
    if (!wide_) return kMaxFeatures;
    return is_8_bit(x_.form()) ? kSafeByteDepth : weight_.fields.word_depth;
  }

  void multiply(Int8Block& block) {
    const std::array by_form = {kernels_.multiply_bytes, kernels_.multiply_pairs,
                                kernels_.multiply_words, kernels_.multiply_bands};
    const auto kernel = by_form[static_cast<int>(x_.form())];
    const int64_t run = block.spill > 0 ? round_up(safe_depth(), block.spill) : safe_depth();
    const int64_t depth = weight_.bands * kBandDepth;
    block.k = {};
    do {  // once even if K is 0, to clear the sums
      block.k = {block.k.end, std::min(block.k.end + run, depth)};
      kernel(block);
      results_.add_run();
    } while (block.k.end < depth);
  }

  int16_t* outlier_tile(int64_t row, int64_t group) const {
    const int64_t k = row / kTileRows * (weight_.inputs + 1) + group * weight_.group_inputs;
    return transposed_ + k * kOutlierTileRows;
  }

  void transpose_for_outliers(int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t group = 0; group < weight_.groups; ++group) {
        const uint8_t* slice = x_.slice(row, group);
        int16_t* target = outlier_tile(row, group) + row % kTileRows;
        for (int64_t k = 0; k < weight_.group_inputs; ++k) {
          target[k * kOutlierTileRows] = static_cast<int16_t>(x_.value(slice, k));
        }
      }
    }
  }

  void add_outliers(int64_t first_output, const int16_t* x, Tile<uint32_t> sums) {
    for (const Range entries :
         Pieces{{0, weight_.group_inputs}, wide_ ? kSafeWordDepth : kMaxFeatures}) {
      kernels_.multiply_outliers({&weight_, first_output, entries, x, !wide_, sums});
      results_.add_run();
    }
  }

  const KernelSet& kernels_;
  const Int8Weight& weight_;
  const IntegerCall& call_;
  bool wide_;
  Scratch scratch_;
  QuantizedRows x_;
  IntegerResults results_;
  int8_t* retiled_;
  int16_t* transposed_;
};

}  // namespace

void int8_linear(const Runtime& runtime, const Int8Weight& weight, const IntegerCall& call) {
  const auto depth = static_cast<double>(weight.group_inputs);
  const Work work{.rows = call.x.rows,
                  .columns = weight.groups * weight.group_panels,
                  .row_multiple = 4,
                  .column_multiple = 1,
                  .element_cost = kPanelWidth * (depth / 40 + 1),
                  .row_cost = static_cast<double>(weight.inputs) / 2,
                  .column_cost = kPanelWidth * depth / 32};
  const auto task = [&](Range rows, Range panels) {
    const Pieces blocks = even_pieces(rows, block_rows_for(weight, call), kRowMultiple);
    Int8Task task(runtime.kernels, weight, call, std::min(blocks.step, rows.size()));
    for (const Range block : blocks) task.run(block, panels);
  };
  run_tasks(runtime, work, std::cref(task));
}

}  // namespace fakelowp
