// What the quantised formats share: where a tile's weights lie, and activations in the form that a stage holds.
//
// The weights are read in the checkpoint's own layout, so it is the activations that adapt. To prepare them is to round
// them to e4m3 for fp8, and to reorder them for the 4-bit formats. That goes by steps of 128 inputs, with a thread for
// each pack of eight. The grouped GEMM reads rows that a small kernel, or the epilogue of the GEMM before, has
// prepared.
#pragma once

#include "experts/problem.cuh"

namespace moe_gate::experts::quantized {

constexpr int kDepth = 128, kStepPacks = kDepth / 8;
constexpr int kOutputGroup = 32;  // consecutive outputs, which every size is a multiple of

// Where the blocks of a tile start among the outputs. A block may lie past the last output.
struct BlockPlaces {
  int part_step, block_step, halves, end;  // `end` is that of the outputs, or of the gate's half

  MOE_DEVICE explicit BlockPlaces(Params const& params)
      : part_step(params.part_step),
        block_step(params.block_step),
        halves(params.has_halves()),
        end(params.args.outputs >> halves) {}

  MOE_DEVICE int first_output(int tile, int block) const {
    return (2 * tile + block / 2) * part_step + block % 2 * block_step;
  }
  // Whether no block of the tile from this one on holds an output.
  MOE_DEVICE bool is_idle(int tile, int block) const { return first_output(tile, block & ~halves) >= end; }
};

// Prepared activations in global memory: [rows, steps] lines of `Format::kRowBytes`, with zeros past the last input.
// For fp8, [steps, rows] scales follow them.
template <class Format>
struct PreparedRows {
  char* lines;
  int rows, steps;

  MOE_HOST_DEVICE PreparedRows(void const* data, int rows, int inputs)
      : lines(static_cast<char*>(const_cast<void*>(data))), rows(rows), steps(ceil_div(inputs, kDepth)) {}

  MOE_DEVICE char* line(int row, int step) const {
    return lines + uint64_t(unsigned(row)) * unsigned(steps * Format::kRowBytes) + step * Format::kRowBytes;
  }
  MOE_DEVICE float* scales(int step) const { return reinterpret_cast<float*>(line(rows, 0)) + int64_t(step) * rows; }

  MOE_DEVICE void store(int row, int step, int pack, typename Format::Ready const& ready) const {
    char* start = line(row, step);
    ready.store(pack, [&](int byte) { return start + byte; });
    if constexpr (Format::kScalesActivations) {
      if (pack == 0) scales(step)[row] = ready.scale;
    }
  }
};

// Where fp8's mainloop finds the scale of a tile's row: one load of 16 bytes gives a thread four of its columns.
MOE_DEVICE int scale_place(int row) { return (row & ~14) | (row & 6) << 1 | (row & 8) >> 2; }

}  // namespace moe_gate::experts::quantized
