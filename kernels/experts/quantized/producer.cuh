// The warps that fill the stages of a quantised GEMM.
#pragma once

#include "experts/copies.cuh"
#include "experts/quantized/operands.cuh"
#include "experts/storage.cuh"

namespace moe_gate::experts::quantized {

// The bytes of an output that a box holds: one step, or as many as fill a swizzled line.
template <class Format, Form kForm>
constexpr int kBoxBytes = kForm == Form::kNarrow ? kTileRowBytes : Format::kBlockBytes / kBlock;

// A box is one block's. The map counts pairs of bytes.
template <class Format>
cudaError_t encode_weights(CUtensorMap& map, GemmArguments const& args, Tiling const& tiling) {
  constexpr int kLineBytes = Format::kBlockBytes / kBlock;
  unsigned box_bytes = tiling.blocks == kBlocks<Form::kNarrow> ? kBoxBytes<Format, Form::kNarrow> : kLineBytes;
  cuuint64_t bytes = cuuint64_t(args.inputs) * kLineBytes / kDepth, outputs = args.outputs;
  cuuint64_t shape[] = {bytes / 2, outputs, cuuint64_t(args.experts)}, strides[] = {bytes, bytes * outputs};
  cuuint32_t box[] = {box_bytes / 2, kBlock, 1};
  auto swizzle = box_bytes == kTileRowBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  // L2 fetches the next step's line with this one. Lines that wait any longer for their step may be read twice.
  auto fetch = kLineBytes == kTileRowBytes ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  return encode_map(map, args.weights, shape, strides, box, fetch, swizzle);
}

// One warp.
template <class Format, Form kForm>
class WeightLoader {
 public:
  MOE_DEVICE WeightLoader(Params const& params, Storage& storage)
      : params_(params), storage_(storage), places_(params), copier_(params) {}

  MOE_DEVICE void load(Work const& work) {
    if constexpr (kForm == Form::kNarrow) load<false>(work);
    else with_constant(params_.tiling.cluster > 1, [&](auto paired) { load<paired>(work); });
  }

 private:
  // Each CTA of a pair copies half of the blocks, to both.
  template <bool kPaired>
  MOE_DEVICE void load(Work const& work) {
    constexpr int kOwn = kBlocks<kForm> >> kPaired, kBox = kBoxBytes<Format, kForm>;
    constexpr int kStepColumns = Format::kBlockBytes / kBlock / 2,
                  kStageColumns = kStageSteps<Format, kForm> * kStepColumns;
    constexpr int kBoxes = 2 * kStageColumns / kBox;  // of a block
    auto uniform = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
    int tile = uniform(work.output_tile), expert = uniform(work.expert), end = uniform(work.steps) * kStepColumns;
    int first = kPaired ? blockIdx.x % 2 * kOwn : 0;
    // The next tile is drawn as late as still hides the draw's latency.
    constexpr int kLeadColumns = 4 * kStepColumns;
    int drawing = params_.ragged.tickets.counters ? most(end - kLeadColumns, 0) / kStageColumns * kStageColumns : -1;
    MOE_NO_UNROLL
    for (int column = 0; column < end; column += kStageColumns, at_.advance(params_.stages)) {
      uint32_t stage = shared_address(storage_.stage(params_, at_.stage())) + first * kBlock * kBox;
      Barrier& full = storage_.operands.acquire(at_);
      if (!elect_one()) continue;
      MOE_UNROLL
      for (int i = 0; i < kOwn * kBoxes; ++i) {
        copier_.template start<kPaired>(
            stage + i * kBlock * kBox,
            {column + i % kBoxes * kBox / 2, places_.first_output(tile, first + i / kBoxes), expert}, full);
      }
      full.arrive_expecting(kStageSteps<Format, kForm> * kBlocks<kForm> * Format::kBlockBytes);
      if (column == drawing) storage_.wants_tile.arrive();
    }
  }

  Params const& params_;
  Storage& storage_;
  BlockPlaces<kForm> places_;
  WeightCopier copier_;
  RuntimeCursor at_;
};

// Two warps, which also copy the scales. A stage holds a row of activations as one or two lines of 128 bytes, each in a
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
    if constexpr (kForm == Form::kNarrow) gather_few(work, slots);
    else if (params_.copies_activations) copy(work);
    else gather<kRowGroup>(work, slots);
  }

 private:
  static constexpr int kLines = Format::kRowBytes / kTileRowBytes;
  static constexpr int kMostRows = Format::kMostRows, kSteps = kStageSteps<Format, kForm>;

  // Rows that are already sorted come by TMA. The box may reach into the next tile's rows, whose products nobody reads.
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
    for (int step = 0; step < work.steps; ++step) {
      uint32_t target = shared_address(lines()) + line * kTileRowBytes + (pack ^ line % 8) * 16;
      Barrier& full = storage_.operands.acquire(at_);
      MOE_UNROLL
      for (int row = 0; row < Rows; row += kPassRows) {
        if (row >= Rows - kRowGroup && row >= work.rows) continue;
        MOE_UNROLL
        for (int byte = 0; byte < Format::kRowBytes; byte += 16 * kLanes) {
          copy_pack((target ^ byte % kTileRowBytes) + byte / kTileRowBytes * tile_bytes + row * kTileRowBytes,
                    packs[row / kPassRows] + byte, true);
        }
      }
      scales_.load(step, at_.stage());
      finish_stage(full);
      MOE_UNROLL
      for (char const*& each : packs) asm volatile("add.s64 %0, %0, %1;" : "+l"(each) : "n"(Format::kRowBytes));
    }
  }

  // A narrow tile has few rows, and a stage holds so much of each that it takes all the threads to copy.
  MOE_DEVICE void gather_few(Work const& work, int const* slots) {
    static_assert(kSteps * Format::kRowBytes == 16 * kGatherThreads);
    PreparedRows<Format> source(params_.args.activations, params_.activation_rows, params_.args.inputs);
    int pack = thread_, own_step = 16 * pack / Format::kRowBytes;
    unsigned own_row = slots[thread_ % 32] / params_.top_k, row_bytes = work.steps * Format::kRowBytes;
    char const* packs = source.lines + 16 * pack;
    MOE_NO_UNROLL
    for (int step = 0; step < work.steps; step += kSteps, packs += 16 * kGatherThreads) {
      uint32_t target = shared_address(lines()) + pack / 8 * params_.tiling.rows * kTileRowBytes + pack % 8 * 16;
      Barrier& full = storage_.operands.acquire(at_);
      MOE_NO_UNROLL
      for (int first = 0; first < work.rows; first += 4) {
        MOE_UNROLL
        for (int row = first; row < first + 4; ++row) {
          char const* from = packs + uint64_t(__shfl_sync(kWholeWarp, own_row, row)) * row_bytes;
          copy_pack_if(row < work.rows && step + own_step < work.steps, (target ^ row % 8 * 16) + row * kTileRowBytes,
                       from, true);
        }
      }
      scales_.load(step, at_.stage());
      finish_stage(full);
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
  typename Format::template ScaleLoader<kForm> scales_;
  int thread_;
  RuntimeCursor at_;
};

}  // namespace moe_gate::experts::quantized
