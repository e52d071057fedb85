// The warps that fill the stages: the matrices come by TMA, and the sources row by row, since TMA cannot gather.
#pragma once

#include "experts/storage.cuh"

namespace moe_gate::experts {

// A block is one box of the map. In linear, the map is the matrices as they lie.
//
// Outer must read zeros past an expert's last row, where there may be NaN. Its map's second dimension is a window of 64
// rows, which the third moves a row at a time from 64 before the first. A box that starts inside the window leaves it
// early, and the rest of the box is zero.
template <bool kOuter>
cudaError_t encode_matrices(CUtensorMap& map, GemmArguments const& args) {
  cuuint64_t inner = kOuter || args.transposed ? args.outputs : args.inputs, row_bytes = 2 * inner;
  cuuint64_t rows = kOuter ? kTileDepth : args.transposed ? args.inputs : args.outputs;
  cuuint64_t shape[] = {inner, rows, cuuint64_t(kOuter ? args.rows + kTileDepth : args.experts)};
  cuuint64_t strides[] = {row_bytes, kOuter ? row_bytes : rows * row_bytes};
  cuuint32_t box[] = {kTileDepth, kBlock, 1};
  uintptr_t start = reinterpret_cast<uintptr_t>(args.matrices) - (kOuter ? kTileDepth * row_bytes : 0);
  return encode_map(map, reinterpret_cast<void*>(start), shape, strides, box, CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

template <bool kOuter>
MOE_DEVICE int3 corner_of_block(Params const& params, Work const& work, int block, int step) {
  int blocks = params.tiling.blocks, output = (work.output_tile * blocks + block) * kBlock, depth = step * kTileDepth;
  if constexpr (kOuter) {
    int missing = most(0, depth + kTileDepth - work.rows);
    return {output, missing, work.first_row + depth + kTileDepth - missing};
  }
  if (params.has_halves()) {
    bool is_up = 2 * block >= blocks;
    output = (work.output_tile * blocks / 2 + block) * kBlock + is_up * (params.args.outputs - blocks * kBlock) / 2;
  }
  return params.args.transposed ? int3{output, depth, work.expert} : int3{depth, output, work.expert};
}

// Starts a copy to the same place in both CTAs of a cluster if `shared`.
MOE_DEVICE void load_block(void* block, CUtensorMap const& map, int3 corner, Barrier& full, bool shared,
                           uint64_t policy) {
#define MOE_LOAD_BLOCK(multicast, mask)                                                                              \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast               \
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], " mask "%7;" ::"r"(shared_address(block)),           \
               "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(shared_address(&full)), "h"(uint16_t(3)), \
               "l"(policy)                                                                                           \
               : "memory")
  if (shared) MOE_LOAD_BLOCK(".multicast::cluster", "%6, ");
  else MOE_LOAD_BLOCK("", "");
#undef MOE_LOAD_BLOCK
}

// A tile's share of what the next kernel will read of its expert.
MOE_DEVICE void prefetch_next(Params const& params, Work const& work) {
  constexpr int kPiece = 16384;
  int bytes = params.args.next_bytes;
  for (int at = work.output_tile * kPiece; at < bytes; at += params.ragged.rows.value * kPiece) {
    char const* piece = params.args.next + int64_t(work.expert) * bytes + at;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(piece), "r"(least(kPiece, bytes - at)));
  }
}

// By one warp.
template <bool kOuter>
MOE_DEVICE void load_matrices(Params const& params, Storage& storage) {
  Tiling const& tiling = params.tiling;
  uint64_t policy;
  if (tiling.streaming) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  int rank = blockIdx.x % tiling.cluster;
  RuntimeCursor at;
  for (Tiles tiles(storage); tiles.valid(); tiles.advance()) {
    Work const& work = tiles.work;
    MOE_NO_UNROLL
    for (int step = 0; step < work.steps; ++step, at.advance(params.stages)) {
      Barrier& full = storage.operands.acquire(at);
      if (elect_one()) {
        full.arrive_expecting(tiling.blocks * kBlockBytes);
        MOE_NO_UNROLL
        for (int block = rank; block < tiling.blocks; block += tiling.cluster) {
          int3 corner = corner_of_block<kOuter>(params, work, block, step);
          char* target = storage.stage(params, at.stage()) + block * kBlockBytes;
          load_block(target, params.matrices, corner, full, tiling.cluster > 1, policy);
        }
        if (tiling.lookahead && step + tiling.lookahead < work.steps) {
          MOE_NO_UNROLL
          for (int block = rank; block < tiling.blocks; block += tiling.cluster) {
            int3 corner = corner_of_block<kOuter>(params, work, block, step + tiling.lookahead);
            asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&params.matrices),
                         "r"(corner.x), "r"(corner.y), "r"(corner.z));
          }
        }
      }
      __syncwarp();
    }
    if (params.args.next && elect_one()) prefetch_next(params, work);
    __syncwarp();
  }
}

// Eight threads copy 128 bytes of a source, so a pass of the two warps fills eight lines of a stage, swizzled as TMA
// would. In linear a line is 64 inputs of one row of the tile. In outer the first 64 lines are 64 inputs of the step's
// rows, and the others the next 64 inputs.
class Gather {
 public:
  MOE_DEVICE Gather(Params const& params, Storage& storage)
      : params_(params), storage_(storage), line_(threadIdx.x % kGatherThreads / 8), pack_(threadIdx.x % 8) {}

  MOE_DEVICE void linear(Work const& work, int const* slots) {
    unsigned sources[kMostRows / 8];
    MOE_UNROLL
    for (int pass = 0; pass < kMostRows / 8; ++pass) sources[pass] = slots[8 * pass + line_] / params_.top_k;
    MOE_NO_UNROLL
    for (int step = 0; step < work.steps; ++step) {
      fill_stage([&](uint32_t target) {
        int input = step * kTileDepth + 8 * pack_;
        MOE_UNROLL
        for (int pass = 0; pass < kMostRows / 8; ++pass) {
          if (8 * pass + line_ < work.rows) copy(target + pass * kPassBytes, sources[pass], input, true);
        }
      });
    }
  }

  MOE_DEVICE void outer(Work const& work, int const* slots) {
    constexpr int kPasses = kTileDepth / 8;
    int const* order = params_.args.order;
    int own[kPasses];  // read a step ahead
    MOE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) own[pass] = slots[8 * pass + line_];
    MOE_NO_UNROLL
    for (int row = line_; row < line_ + work.rows; row += kTileDepth) {
      fill_stage([&](uint32_t target) {
        MOE_UNROLL
        for (int pass = 0; pass < 2 * kPasses; ++pass) {
          int input = work.first_input + pass / kPasses * kTileDepth + 8 * pack_, i = pass % kPasses;
          copy(target + pass * kPassBytes, own[i] / params_.top_k, input, row + 8 * i < work.rows);
        }
      });
      MOE_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        int next = work.first_row + least(row + kTileDepth + 8 * pass, work.rows - 1);
        own[pass] = order ? order[next] : next;
      }
    }
  }

 private:
  static constexpr int kPassBytes = 8 * kTileRowBytes;

  template <class Copies>
  MOE_DEVICE void fill_stage(Copies copies) {
    char* lines = storage_.stage(params_, at_.stage()) + params_.tiling.blocks * kBlockBytes;
    Barrier& full = storage_.operands.acquire(at_);
    copies(shared_address(lines) + line_ * kTileRowBytes + (pack_ ^ line_) * 16);
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&full)) : "memory");
    at_.advance(params_.stages);
  }

  // Eight inputs, or zeros if the source or the inputs do not exist.
  MOE_DEVICE void copy(uint32_t target, unsigned source, int input, bool exists) const {
    unsigned inputs = params_.args.inputs;
    auto* column = static_cast<char const*>(params_.args.sources) + 2 * input;
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(column + uint64_t(source) * (2 * inputs)), "r"(exists && input < inputs ? 16 : 0)
                 : "memory");
  }

  Params const& params_;
  Storage& storage_;
  int line_, pack_;
  RuntimeCursor at_;
};

template <bool kOuter>
MOE_DEVICE void gather_sources(Params const& params, Storage& storage) {
  Gather gather(params, storage);
  for (Tiles tiles(storage); tiles.valid(); tiles.advance()) {
    if constexpr (kOuter) gather.outer(tiles.work, tiles.slots());
    else gather.linear(tiles.work, tiles.slots());
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace moe_gate::experts
