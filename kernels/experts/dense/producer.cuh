// The warps that fill the stages with 16-bit operands: by TMA, but for activations that must be gathered row by row.
// Every instruction between a stage's release and its copies delays the mainloop, so all that can be is settled first.
#pragma once

#include "experts/copies.cuh"
#include "experts/storage.cuh"

namespace moe_gate::experts::dense {

constexpr int kBlockBytes = kBlock * kTileRowBytes;

// A block is one box of the map.
template <Form kForm>
cudaError_t encode_weights(CUtensorMap& map, GemmArguments const& args) {
  constexpr bool kWeightGradient = kForm == Form::kWeightGradient;
  cuuint64_t inner = kWeightGradient || args.transposed ? args.outputs : args.inputs;
  cuuint64_t rows = kWeightGradient ? args.rows : args.transposed ? args.inputs : args.outputs;
  cuuint64_t experts = kWeightGradient ? 1 : args.end_expert - args.first_expert;
  cuuint64_t shape[] = {inner, rows, experts}, strides[] = {2 * inner, 2 * inner * rows};
  cuuint32_t box[] = {kTileDepth, kBlock, 1};
  return encode_map(map, args.weights, shape, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

// A block of the factor lies in a stage as one of transposed weights does, but has only as many lines as the rank.
inline cudaError_t encode_adapter(Params& params) {
  GemmArguments const& args = params.args;
  cuuint64_t outputs = args.outputs, rank = args.rank;
  cuuint64_t shape[] = {outputs, rank, cuuint64_t(args.experts)}, strides[] = {2 * outputs, 2 * outputs * rank};
  cuuint32_t box[] = {kBlock, cuuint32_t(least(args.rank, kTileDepth)), 1};
  MOE_TRY(encode_map(params.factor, args.factor, shape, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_256B));
  return encode_tiles(params.narrow, {args.narrow, args.rows, args.rank, args.rank}, params.tiling.rows);
}

// One warp. In an adapter's steps it copies both operands.
template <Form kForm>
class WeightLoader {
 public:
  MOE_DEVICE WeightLoader(Params const& params, Storage& storage)
      : params_(params), storage_(storage), copier_(params) {}

  MOE_DEVICE void load(Work const& work) {
    GemmArguments const& args = params_.args;
    auto uniform = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
    // Block b of part p starts at the output `first + p * part_step + b * block_step`.
    bool is_lone = params_.has_lone_block<kForm>();
    int part_step = params_.has_halves() || is_lone ? kBlock : kPartOutputs;
    int block_step = params_.has_halves() ? args.outputs / 2 : kBlock;
    int first = uniform(work.output_tile) * kParts<kForm> * part_step;
    int depth = kWeightGradient ? uniform(work.first_row) : 0,
        expert = kWeightGradient ? 0 : uniform(work.expert) - args.first_expert;
    int steps = uniform(kWeightGradient ? work.rows / kTileDepth : work.steps);
    auto copy_blocks = [&](WeightCopier const& copier, auto paired, Barrier& full, auto corner) {
      int cta = paired ? blockIdx.x % 2 : 0;
      uint32_t stage = shared_address(storage_.stage(params_, at_.stage())) + cta * 2 * kBlockBytes;
      MOE_UNROLL
      for (int block = 0; block < (paired ? 2 : kBlocks<kForm>); ++block) {
        int output = first + (cta + block / 2) * part_step + block % 2 * block_step;
        if (block == 0 || !is_lone) copier.template start<paired>(stage + block * kBlockBytes, corner(output), full);
      }
    };
    int blocks = is_lone ? 1 : kBlocks<kForm>;
    auto run = [&](auto transposed, auto paired) {
      MOE_NO_UNROLL
      for (; steps > 0; --steps, depth += kTileDepth, at_.advance(params_.stages)) {
        Barrier& full = storage_.operands.acquire(at_);
        if (!elect_one()) continue;
        copy_blocks(copier_, paired, full,
                    [&](int output) { return transposed ? int3{output, depth, expert} : int3{depth, output, expert}; });
        full.arrive_expecting(blocks * kBlockBytes);
      }
    };
    auto run_adapter = [&](auto paired) {
      int first_row = uniform(work.first_row);
      MOE_NO_UNROLL
      for (int rank = 0; rank < args.rank; rank += kTileDepth, at_.advance(params_.stages)) {
        Barrier& full = storage_.operands.acquire(at_);
        if (!elect_one()) continue;
        copy_blocks(WeightCopier(params_, params_.factor), paired, full,
                    [&](int output) { return int3{output, rank, expert + args.first_expert}; });
        char* lines = storage_.stage(params_, at_.stage()) + kBlocks<kForm> * kBlockBytes;
        load_tile(lines, params_.narrow, first_row, rank, full);
        full.arrive_expecting((blocks * least(args.rank, kTileDepth) + params_.tiling.rows) * kTileRowBytes);
      }
    };
    with_constant(kForm != Form::kNarrow && params_.tiling.cluster > 1, [&](auto paired) {
      with_constant(kWeightGradient || args.transposed, [&](auto transposed) { run(transposed, paired); });
      if constexpr (!kWeightGradient) run_adapter(paired);
    });
    __syncwarp();
    if (kWeightGradient && work.rows % kTileDepth) load_last_rows(first, depth, work.rows % kTileDepth);
  }

 private:
  static constexpr bool kWeightGradient = kForm == Form::kWeightGradient;

  // TMA would read on into the next expert's rows, where a NaN would survive its product with zero. So the lanes copy
  // the weight gradient's last step themselves, with zeros to the end of the last wgmma.
  MOE_DEVICE void load_last_rows(int first_output, int first_row, int rows) {
    int lane = threadIdx.x % 32, output = first_output + 8 * lane, outputs = params_.args.outputs;
    uint32_t block = shared_address(storage_.stage(params_, at_.stage())) + lane / 8 * kBlockBytes;
    auto* source = static_cast<uint16_t const*>(params_.args.weights) + int64_t(first_row) * outputs + output;
    Barrier& full = storage_.operands.acquire(at_);
    MOE_NO_UNROLL
    for (int first = 0; first < rows; first += 16) {
      MOE_UNROLL
      for (int i = 0; i < 16; ++i, source += outputs) {
        uint32_t target = block + (first + i) * kTileRowBytes + (lane ^ i) % 8 * 16;
        copy_pack(target, source, first + i < rows && output < outputs);
      }
    }
    hold_for_copies(full);
    __syncwarp();
    if (lane == 0) full.arrive();
    at_.advance(params_.stages);
  }

  Params const& params_;
  Storage& storage_;
  WeightCopier copier_;
  RuntimeCursor at_;
};

// Two warps. Eight threads copy 128 bytes of a row, so a pass of both warps fills eight lines of a stage, swizzled as
// TMA would. In linear a line is 64 inputs of one row of the tile. In weight_gradient the first 64 lines are 64 inputs
// of the step's rows, and the others the next 64 inputs.
//
// Each copy of a step has its address in registers of its own. A register is free again only once its copy has left the
// queue to shared memory, which the wgmmas keep long.
template <Form kForm>
class ActivationLoader {
 public:
  MOE_DEVICE ActivationLoader(Params const& params, Storage& storage)
      : params_(params), storage_(storage), line_(threadIdx.x % kGatherThreads / 8), pack_(threadIdx.x % 8) {}

  MOE_DEVICE void load(Work const& work, int const* slots) {
    if constexpr (kForm == Form::kWeightGradient) load_for_gradient(work, slots);
    else if (kForm == Form::kWide && params_.copies_activations) copy_rows(work);
    else load_linear<kRowGroup>(work, slots);
    if constexpr (kForm != Form::kWeightGradient) pass_adapter();
  }

 private:
  // The threads that a stage waits for must also arrive in the steps where they copy nothing.
  MOE_DEVICE void pass_adapter() {
    bool is_by_tma = kForm == Form::kWide && params_.copies_activations;
    if (is_by_tma && threadIdx.x % kGatherThreads >= 32) return;
    MOE_NO_UNROLL
    for (int rank = 0; rank < params_.args.rank; rank += kTileDepth, at_.advance(params_.stages)) {
      Barrier& full = storage_.operands.acquire(at_);
      if (!is_by_tma || elect_one()) full.arrive();
    }
  }

  // The box may reach into the next tile's rows, whose products nobody reads.
  MOE_DEVICE void copy_rows(Work const& work) {
    if (threadIdx.x % kGatherThreads >= 32) return;
    MOE_NO_UNROLL
    for (int input = 0; input < params_.args.inputs; input += kTileDepth, at_.advance(params_.stages)) {
      char* lines = storage_.stage(params_, at_.stage()) + kBlocks<kForm> * kBlockBytes;
      Barrier& full = storage_.operands.acquire(at_);
      if (!elect_one()) continue;
      load_tile(lines, params_.activations, work.first_row, input, full);
      full.arrive_expecting(params_.tiling.rows * kTileRowBytes);
    }
  }

  // Finds the least `Rows` that holds the tile, since a condition on every copy would cost more than it saves.
  template <int Rows>
  MOE_DEVICE void load_linear(Work const& work, int const* slots) {
    if constexpr (kForm == Form::kWide && Rows < kMostRows) {
      if (work.rows > Rows) return load_linear<Rows + kRowGroup>(work, slots);
    }
    constexpr int kSteps = 4;  // that share their addresses
    MOE_NO_UNROLL
    for (int first = 0; first < params_.args.inputs; first += kSteps * kTileDepth) {
      char const* packs[Rows / 8];
      MOE_UNROLL
      for (int pass = 0; pass < Rows / 8; ++pass)
        packs[pass] = row_of(slots[8 * pass + line_]) + 2 * first + 16 * pack_;
      int left = params_.args.inputs - first;
      MOE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        if (step * kTileDepth >= left) break;
        fill_stage([&](uint32_t target) {
          MOE_UNROLL
          for (int pass = 0; pass < Rows / 8; ++pass) {
            bool has_row = 8 * pass < Rows - kRowGroup || 8 * pass < work.rows - line_;
            bool has_inputs = step * kTileDepth < left - 8 * pack_;
            copy_pack(target + pass * kPassBytes, packs[pass] + step * kTileRowBytes, has_row && has_inputs);
          }
        });
      }
    }
  }

  // Of the eight threads of a line, each finds the address for one pass. They read its slot two steps early.
  MOE_DEVICE void load_for_gradient(Work const& work, int const* slots) {
    constexpr int kPasses = kTileDepth / 8;
    int const* order = params_.args.order;
    int own = 8 * pack_ + line_, left = params_.args.inputs - work.first_input - 8 * pack_;
    auto step = [&](int first, char const* found) {
      char const* packs[kPasses];
      MOE_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        packs[pass] = reinterpret_cast<char const*>(__shfl_sync(kWholeWarp, uintptr_t(found), pass, 8)) + 16 * pack_;
      }
      fill_stage([&](uint32_t target) {
        MOE_UNROLL
        for (int pass = 0; pass < kPasses; ++pass) {
          bool exists = 8 * pass < work.rows - first - line_;
          copy_pack(target + pass * kPassBytes, packs[pass], exists && left > 0);
          copy_pack(target + pass * kPassBytes + kBlockBytes, packs[pass] + kTileRowBytes, exists && left > kTileDepth);
        }
      });
    };
    auto slot_of = [&](int row) {
      row = work.first_row + least(row, work.rows - 1);
      return order ? order[row] : row;
    };
    int2 ahead{slots[own], slots[kTileDepth + own]};
    MOE_NO_UNROLL
    for (int first = 0; first < work.rows; first += 2 * kTileDepth) {
      char const *even = row_of(ahead.x) + 2 * work.first_input, *odd = row_of(ahead.y) + 2 * work.first_input;
      ahead = {slot_of(first + 2 * kTileDepth + own), slot_of(first + 3 * kTileDepth + own)};
      step(first, even);
      if (first + kTileDepth < work.rows) step(first + kTileDepth, odd);
    }
  }

  MOE_DEVICE char const* row_of(int slot) const {
    return static_cast<char const*>(params_.args.activations) +
           uint64_t(unsigned(slot / params_.top_k)) * unsigned(2 * params_.args.inputs);
  }

  template <class Copies>
  MOE_DEVICE void fill_stage(Copies copies) {
    char* lines = storage_.stage(params_, at_.stage()) + kBlocks<kForm> * kBlockBytes;
    Barrier& full = storage_.operands.acquire(at_);
    copies(shared_address(lines) + line_ * kTileRowBytes + (pack_ ^ line_) * 16);
    arrive_after_copies(full);
    at_.advance(params_.stages);
  }

  Params const& params_;
  Storage& storage_;
  int line_, pack_;
  RuntimeCursor at_;
};

}  // namespace moe_gate::experts::dense
