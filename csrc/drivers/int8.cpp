// The dense int8 driver. A task quantizes a cache block of rows once, which then stays in L2 while
// the weights stream past it, a few panels at a time. Those panels are multiplied by a few of its
// rows at a time, and each such output block is stored while it is still in L1.
#include "base/cpu_features.h"
#include "drivers/integer_results.h"
#include "runtime/partition.h"
#include "runtime/scratch.h"

namespace fakelowp {
namespace {

constexpr int64_t kCacheBlockBytes = 384 << 10;
constexpr int64_t kMostCacheBlockRows = 264;
constexpr int64_t kMostOutputBlockRows = 24;
constexpr int64_t kOutputBlockPanels = kMostTilePanels;
// With one row, a wide output block makes for long streams.
constexpr int64_t kStreamedPanels = 128;
static_assert(kMostOutputBlockRows <= kOutlierRowPanelHeight);

const ProductKernel<Int8Args>& product_for(const IntegerKernels& kernels, RowForm form) {
  switch (form) {
    case RowForm::kBytes: return kernels.multiply_bytes;
    case RowForm::kPairs: return kernels.multiply_saturating;
    case RowForm::kWords: return kernels.multiply_words;
    case RowForm::kBands: break;
  }
  return kernels.multiply_bands;
}

int64_t cache_block_rows_for(const Int8Weight& weight, const IntegerCall& call, TileShape tile) {
  const int64_t row_bytes =
      weight.groups * QuantizedRows::slice_bytes(row_form(call), weight.group_inputs) + 64;
  // However long the rows are, a few tiles share each reading of the weights.
  const int64_t rows =
      std::clamp(kCacheBlockBytes / row_bytes, kMostOutputBlockRows / 2, kMostCacheBlockRows);
  return round_up(rows, tile.rows);
}

class Int8Task {
 public:
  Int8Task(const KernelSet& kernels, const Int8Weight& weight, const IntegerCall& call,
           int64_t cache_block_rows)
      : kernels_(kernels.integer),
        product_(product_for(kernels_, row_form(call))),
        output_block_rows_(std::min(round_down(kMostOutputBlockRows, product_.tuning.tile.rows),
                                    cache_block_rows)),
        output_block_panels_(cache_block_rows == 1 && weight.is_native() ? kStreamedPanels
                                                                         : kOutputBlockPanels),
        weight_(weight),
        call_(call),
        wide_(!sums_fit_32_bits(call, weight.fields.largest_row_norm)),
        x_(kernels_, call,
           {.capacity = cache_block_rows,
            .groups = weight.groups,
            .with_sums = weight.fields.asymmetric != 0},
           scratch_),
        results_(kernels, call, weight.tables,
                 {.rows = output_block_rows_,
                  .columns = std::min(output_block_panels_, weight.group_panels) * kPanelWidth,
                  .wide = wide_},
                 scratch_),
        copied_panels_(scratch_.take<int8_t>(
            weight.is_native() ? 0 : kOutputBlockPanels * weight.panel_bytes())),
        transposed_(scratch_.take<int16_t>(has_outliers()
                                               ? ceil_div(cache_block_rows, output_block_rows_) *
                                                     (weight.inputs + 1) * kOutlierRowPanelHeight
                                               : 0)) {}

  // Panels are counted across groups.
  void run(Range rows, Range panels) {
    if (x_.load(rows) && has_outliers()) transpose_for_outliers(rows.size());
    const int64_t width = output_block_width(rows.size());
    const int64_t per_group = weight_.group_panels;
    for (int64_t group = panels.begin / per_group; group * per_group < panels.end; ++group) {
      const Range in_group = panels.clipped_to({group * per_group, (group + 1) * per_group});
      for (const Range output_block_panels : Pieces{in_group, width}) {
        run_panels(rows, group, output_block_panels);
      }
    }
  }

 private:
  bool has_outliers() const { return weight_.fields.outlier_count > 0; }

  // In panels. When K is cut into runs, each run passes over the whole output block. So only a
  // narrow output block keeps the weights in the order that prefetching expects.
  int64_t output_block_width(int64_t rows) const {
    if (!wide_ || (rows == 1 && !reads_one_stream_best())) return output_block_panels_;
    const TileShape tile = kernels_.multiply_bands.tuning.tile;
    return rows < tile.rows ? 1 : tile.panels;
  }

  void run_panels(Range rows, int64_t group, Range panels) {
    const int64_t group_start = group * weight_.group_outputs;
    const int64_t first = group_start + (panels.begin - group * weight_.group_panels) * kPanelWidth;
    results_.select_outputs({first, std::min(first + panels.size() * kPanelWidth,
                                             group_start + weight_.group_outputs)});
    Int8Args args{};
    args.x_stride = x_.stride();
    args.weights = native_panels(panels);
    const int64_t end = weight_.is_native() ? weight_.groups * weight_.group_panels : panels.end;
    args.fetch_limit = (end - panels.begin) * weight_.panel_bytes();
    args.band_sums = weight_.band_sums.address(panels.begin * weight_.band_sums_per_panel());
    args.pairings = weight_.pairings.address(panels.begin * weight_.bands);
    args.bands = weight_.bands;
    args.spill = std::min(call_.spill, kMaxFeatures);
    for (const Range output_block_rows : Pieces{rows, output_block_rows_}) {
      const int64_t first_row = output_block_rows.begin - rows.begin;
      args.x = x_.slice(first_row, group);
      args.sums = results_.start(output_block_rows.size());
      multiply(args);
      if (has_outliers()) add_outliers(first, outlier_row_panel(first_row, group), args.sums);
      results_.finish(x_, first_row, output_block_rows,
                      weight_.fields.asymmetric != 0 ? x_.sums(group) + first_row : nullptr);
    }
  }

  const uint8_t* native_panels(Range panels) {
    if (weight_.is_native()) return weight_.values.address(panels.begin * weight_.panel_bytes());
    weight_.copy_panels(panels, copied_panels_);
    return reinterpret_cast<const uint8_t*>(copied_panels_);
  }

  // How many products can be summed in 32 bits.
  int64_t safe_depth() const {
    if (!wide_) return kMaxFeatures;
    return is_8_bit(x_.form()) ? kSafeByteDepth : weight_.fields.word_depth;
  }

  void multiply(Int8Args& args) {
    const int64_t run = args.spill > 0 ? round_up(safe_depth(), args.spill) : safe_depth();
    const int64_t depth = weight_.bands * kBandDepth;
    args.k = {};
    do {  // once even if K is 0, to clear the sums
      args.k = {args.k.end, std::min(args.k.end + run, depth)};
      product_.run(args);
      results_.add_run();
    } while (args.k.end < depth);
  }

  int16_t* outlier_row_panel(int64_t row, int64_t group) const {
    const int64_t k =
        row / output_block_rows_ * (weight_.inputs + 1) + group * weight_.group_inputs;
    return transposed_ + k * kOutlierRowPanelHeight;
  }

  void transpose_for_outliers(int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t group = 0; group < weight_.groups; ++group) {
        const uint8_t* slice = x_.slice(row, group);
        int16_t* target = outlier_row_panel(row, group) + row % output_block_rows_;
        for (int64_t k = 0; k < weight_.group_inputs; ++k) {
          target[k * kOutlierRowPanelHeight] = static_cast<int16_t>(x_.value(slice, k));
        }
      }
    }
  }

  void add_outliers(int64_t first_output, const int16_t* x, MatrixView<uint32_t> sums) {
    for (const Range entries :
         Pieces{{0, weight_.group_inputs}, wide_ ? kSafeWordDepth : kMaxFeatures}) {
      kernels_.multiply_outliers({&weight_, first_output, entries, x, !wide_, sums});
      results_.add_run();
    }
  }

  const IntegerKernels& kernels_;
  const ProductKernel<Int8Args>& product_;
  int64_t output_block_rows_;
  int64_t output_block_panels_;
  const Int8Weight& weight_;
  const IntegerCall& call_;
  bool wide_;
  Scratch scratch_;
  QuantizedRows x_;
  IntegerResults results_;
  int8_t* copied_panels_;
  int16_t* transposed_;
};

}  // namespace

void int8_linear(const Cpu& cpu, const Int8Weight& weight, const IntegerCall& call) {
  const Tuning tuning = product_for(cpu.kernels.integer, row_form(call)).tuning;
  const auto depth = static_cast<double>(weight.group_inputs);
  const Work work{.rows = call.x.rows,
                  .columns = weight.groups * weight.group_panels,
                  .row_multiple = tuning.tile.rows,
                  .column_multiple = 1,
                  .element_cost = kPanelWidth * (depth / tuning.products_per_cycle + 1),
                  .row_cost = static_cast<double>(weight.inputs) / 2,
                  .column_cost = kPanelWidth * depth / 32,
                  .most_cache_block_rows = cache_block_rows_for(weight, call, tuning.tile),
                  .part_columns = kOutputBlockPanels};
  const auto task = [&](PartQueue& parts) {
    Int8Task task(cpu.kernels, weight, call, parts.cache_block_rows());
    while (const std::optional<Part> part = parts.next()) task.run(part->rows, part->columns);
  };
  run_tasks(cpu.threads, work, std::cref(task));
}

}  // namespace fakelowp
