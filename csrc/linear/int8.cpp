// The dense int8 driver. A task quantizes a block of rows once, which then stays in L2 while the
// weights stream past it, a few panels at a time.
#include "linear/integer_results.h"

namespace fakelowp {
namespace {

constexpr int64_t kRowBlockBytes = 384 << 10;
constexpr int64_t kMostBlockRows = 22 * kRowMultiple;
constexpr int64_t kTileRows = 2 * kRowMultiple;
constexpr int64_t kTilePanels = 4;

int64_t block_rows_for(const Int8Weight& weight, const IntegerCall& call) {
  const int64_t row_bytes =
      weight.groups * QuantizedRows::slice_bytes(call.activations, weight.group_inputs) + 64;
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
        wide_(!sums_fit_32_bits(call.activations, weight.fields.largest_row_norm)),
        x_(kernels, call,
           {.capacity = block_rows, .groups = weight.groups, .with_sums = weight.fields.asymmetric != 0},
           scratch_),
        results_(kernels, call, weight.tables,
                 {.rows = kTileRows,
                  .columns = kTilePanels * kPanelWidth,
                  .wide = wide_,
                  .negative_sums = x_.holds_bytes() && kernels.bytes.adds_negative_weights},
                 scratch_),
        retiled_(scratch_.take<int8_t>(weight.is_native() ? 0 : kTilePanels * weight.panel_bytes())) {}

  // Panels are counted across groups.
  void run(Range rows, Range panels) {
    x_.load(rows);
    const int64_t per_group = weight_.group_panels;
    for (int64_t group = panels.begin / per_group; group * per_group < panels.end; ++group) {
      const Range in_group = panels.clipped_to({group * per_group, (group + 1) * per_group});
      for (const Range tile_panels : Pieces{in_group, kTilePanels}) run_panels(rows, group, tile_panels);
    }
  }

 private:
  void run_panels(Range rows, int64_t group, Range panels) {
    const int64_t group_start = group * weight_.group_outputs;
    const int64_t first = group_start + (panels.begin - group * weight_.group_panels) * kPanelWidth;
    results_.select_outputs(
        {first, std::min(first + panels.size() * kPanelWidth, group_start + weight_.group_outputs)});
    Int8Block block{};
    block.x_stride = x_.stride();
    block.weights = native_panels(panels);
    block.band_sums = weight_.band_sums.address(panels.begin * weight_.band_sums_per_panel());
    block.pairings = weight_.pairings.address(panels.begin * weight_.bands);
    block.bands = weight_.bands;
    for (const Range tile_rows : Pieces{rows, kTileRows}) {
      const int64_t first_row = tile_rows.begin - rows.begin;
      block.x = x_.slice(first_row, group);
      block.sums = results_.start(tile_rows.size());
      multiply(block);
      results_.finish(x_, first_row, tile_rows,
                      weight_.fields.asymmetric != 0 ? x_.sums(group) + first_row : nullptr);
    }
  }

  const uint8_t* native_panels(Range panels) {
    if (weight_.is_native()) return weight_.values.address(panels.begin * weight_.panel_bytes());
    weight_.copy_panels(panels, retiled_);
    return reinterpret_cast<const uint8_t*>(retiled_);
  }

  void multiply(Int8Block& block) {
    const auto kernel = x_.holds_bytes()                           ? kernels_.multiply_bytes
                        : call_.activations == Activations::kInt16 ? kernels_.multiply_words
                                                                   : kernels_.multiply_bands;
    const Range depth{0, weight_.bands * kBandDepth};
    if (!wide_) {
      block.k = depth;
      return kernel(block);
    }
    for (const Range run : Pieces{depth, x_.holds_bytes() ? kSafeByteDepth : kSafeWordDepth}) {
      block.k = run;
      kernel(block);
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
