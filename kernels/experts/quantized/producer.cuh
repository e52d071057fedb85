// The warps that fill the stages of a quantised GEMM.
#pragma once

#include "experts/copies.cuh"
#include "experts/quantized/operands.cuh"
#include "experts/storage.cuh"

namespace moe_gate::experts::quantized {

// A box is one block's share of a stage. The map counts pairs of bytes.
template <class Format, Form kForm>
cudaError_t encode_weights(CUtensorMap& map, GemmArguments const& args) {
  constexpr int kLineBytes = Format::kBlockBytes / kBlock;
  unsigned box_bytes = kLineBytes * kStageSteps<kForm>;
  cuuint64_t bytes = cuuint64_t(args.inputs) * kLineBytes / kDepth, outputs = args.outputs;
  cuuint64_t shape[] = {bytes / 2, outputs, cuuint64_t(args.experts)}, strides[] = {bytes, bytes * outputs};
  cuuint32_t box[] = {box_bytes / 2, kBlock, 1};
  auto swizzle = box_bytes == kTileRowBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  // L2 fetches the next step's line with this one. Lines that wait any longer for their step may be read twice, and a
  // stage of the short form has two steps already.
  auto fetch = kForm == Form::kShort         ? CU_TENSOR_MAP_L2_PROMOTION_L2_64B
               : kLineBytes == kTileRowBytes ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                             : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  return encode_map(map, args.weights, shape, strides, box, fetch, swizzle);
}

// One warp.
template <class Format, Form kForm>
class WeightLoader {
 public:
  MOE_DEVICE WeightLoader(Params const& params, Storage& storage)
      : params_(params), storage_(storage), places_(params), copier_(params) {}

  MOE_DEVICE void load(Work const& work) {
    if constexpr (Format::kPairs) with_constant(params_.tiling.cluster > 1, [&](auto paired) { load<paired>(work); });
    else load<false>(work);
  }

 private:
  // Each CTA of a pair copies half of the blocks, to both.
  template <bool kPaired>
  MOE_DEVICE void load(Work const& work) {
    constexpr int kOwn = kBlocks<kForm> >> kPaired, kBoxBytes = kStageSteps<kForm> * Format::kBlockBytes;
    constexpr int kStepColumns = Format::kBlockBytes / kBlock / 2, kStageColumns = kStageSteps<kForm> * kStepColumns;
    auto uniform = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
    int tile = uniform(work.output_tile), expert = uniform(work.expert), end = uniform(work.steps) * kStepColumns;
    int first = kPaired ? blockIdx.x % 2 * kOwn : 0;
    // The next tile is drawn as late as still hides the draw's latency.
    constexpr int kLeadColumns = 4 * kStepColumns;
    int drawing = params_.ragged.tickets.counters ? most(end - kLeadColumns, 0) / kStageColumns * kStageColumns : -1;
    MOE_NO_UNROLL
    for (int column = 0; column < end; column += kStageColumns, at_.advance(params_.stages)) {
      uint32_t stage = shared_address(storage_.stage(params_, at_.stage())) + first * kBoxBytes;
      Barrier& full = storage_.operands.acquire(at_);
      if (!elect_one()) continue;
      MOE_UNROLL
      for (int i = 0; i < kOwn; ++i)
        copier_.template start<kPaired>(stage + i * kBoxBytes, {column, places_.first_output(tile, first + i), expert},
                                        full);
      full.arrive_expecting(kBlocks<kForm> * kBoxBytes);
      if (column == drawing) storage_.wants_tile.arrive();
    }
  }

  Params const& params_;
  Storage& storage_;
  BlockPlaces places_;
  WeightCopier copier_;
  RuntimeCursor at_;
};

// Two warps, which also copy the scales. A step holds a row of activations as one or two lines of 128 bytes, each in a
// swizzled tile of its own.
template <class Format, Form kForm>
class ActivationLoader {
 public:
  MOE_DEVICE ActivationLoader(Params const& params, Storage& storage)
      : params_(params), storage_(storage), scales_(params, storage), thread_(threadIdx.x % kGatherThreads) {}

  MOE_DEVICE void load(Work work, int const* slots) {
    // With bounds that the compiler knows to be the whole warp's, the loops keep their state in uniform registers.
    work.rows = __shfl_sync(kWholeWarp, work.rows, 0), work.steps = ceil_div(params_.args.inputs, kDepth);
    scales_.begin(work, slots);
    if (kForm != Form::kShort && params_.copies_activations) copy(work);
    else gather<kRowGroup>(work, slots);
  }

 private:
  static constexpr int kLines = Format::kRowBytes / kTileRowBytes;
  static constexpr int kMostRows = kMostRowsOf<Format, kForm>, kSteps = kStageSteps<kForm>;

  // Sorted rows come by TMA, unless the tile is short. The box may reach into the next tile's rows, whose products
  // nobody reads.
  MOE_DEVICE void copy(Work const& work) {
    int tile_bytes = params_.tiling.rows * kTileRowBytes;
    MOE_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      Barrier& full = storage_.operands.acquire(at_);
      if (thread_ < 32 && elect_one()) {
        full.expect(kLines * tile_bytes);
        MOE_UNROLL
        for (int i = 0; i < kLines; ++i)
          load_tile(lines() + i * tile_bytes, params_.activations, work.first_row, (step * kLines + i) * kTileDepth,
                    full);
      }
      scales_.load(step, at_.stage());
      finish_stage(full);
    }
  }

  // Finds the least `Rows` that holds the tile. A copy holds on to the registers of its address for a while, so each
  // row keeps its own. Eight threads copy a line, or four if the addresses would take half of the registers.
  // A pass of both warps then takes 16 rows, so the tiling's rows must be a multiple of that.
  template <int Rows>
  MOE_DEVICE void gather(Work const& work, int const* slots) {
    if constexpr (Rows < kMostRows) {
      if (work.rows > Rows) return gather<least(Rows + kRowGroup, kMostRows)>(work, slots);
    }
    constexpr int kLanes = Rows / 2 >= Format::kRegisters.producer ? 4 : 8, kPassRows = kGatherThreads / kLanes;
    PreparedRows<Format> source(params_.args.activations, params_.activation_rows, params_.args.inputs);
    int line = thread_ / kLanes, pack = thread_ % kLanes, tile_bytes = params_.tiling.rows * kTileRowBytes;
    if (kLanes == 4) line = (line & 8) | (line & 1) << 2 | (line & 6) >> 1;  // so that neighbours write to other banks
    char const* packs[Rows / kPassRows];
    MOE_UNROLL
    for (int pass = 0; pass < Rows / kPassRows; ++pass)
      packs[pass] = source.line(slots[kPassRows * pass + line] / params_.top_k, 0) + 16 * pack;
    MOE_NO_UNROLL
    for (int step = 0; step < work.steps; step += kSteps) {
      uint32_t target = shared_address(lines()) + line * kTileRowBytes + (pack ^ line % 8) * 16;
      Barrier& full = storage_.operands.acquire(at_);
      MOE_UNROLL
      for (int row = 0; row < Rows; row += kPassRows) {
        if (row >= Rows - kRowGroup && row >= work.rows) continue;
        MOE_UNROLL
        for (int byte = 0; byte < kSteps * Format::kRowBytes; byte += 16 * kLanes) {
          uint32_t place = (target ^ byte % kTileRowBytes) + byte / kTileRowBytes * tile_bytes + row * kTileRowBytes;
          char const* from = packs[row / kPassRows] + byte;
          if constexpr (kForm == Form::kShort)
            copy_pack_if(row + line < work.rows && step + byte / Format::kRowBytes < work.steps, place, from, true);
          else copy_pack(place, from, true);
        }
      }
      scales_.load(step, at_.stage());
      finish_stage(full);
      MOE_UNROLL
      for (char const*& each : packs)
        asm volatile("add.s64 %0, %0, %1;" : "+l"(each) : "n"(kSteps * Format::kRowBytes));
    }
  }

  MOE_DEVICE void finish_stage(Barrier& full) {
    __syncwarp();
    arrive_after_copies(full);
    at_.advance(params_.stages);
  }

  MOE_DEVICE char* lines() const {
    return storage_.stage(params_, at_.stage()) + kSteps * kBlocks<kForm> * Format::kBlockBytes;
  }

  Params const& params_;
  Storage& storage_;
  typename Format::ScaleLoader scales_;
  int thread_;
  RuntimeCursor at_;
};

}  // namespace moe_gate::experts::quantized
