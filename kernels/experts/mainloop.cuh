// The two warpgroups that multiply. Each has half of a tile's blocks. They leave the product in shared memory for the
// epilogue's warps, and go straight on to the next tile.
//
// A sum runs in one order whatever the tile's shape, so a row gets the same bits in any batch.
#pragma once

#include "common/cluster.cuh"
#include "common/wgmma_chain.cuh"
#include "experts/storage.cuh"

namespace moe_gate::experts {

template <Dtype kDtype>
class Mainloop {
 public:
  MOE_DEVICE Mainloop(Params const& params, Storage& storage, int warpgroup)
      : params_(params), storage_(storage), warpgroup_(warpgroup) {}

  MOE_DEVICE void linear(Work const& work) {
    int rows = __shfl_sync(kWholeWarp, work.rows, 0), steps = __shfl_sync(kWholeWarp, work.steps, 0);
    if (params_.tiling.blocks == 2) linear_tile<1, 8, kMostNarrowRows>(rows, steps);
    else linear_tile<2, 8, kMostRows>(rows, steps);
  }

  MOE_DEVICE void outer(Work const& work) {
    float sums[2][kMostRows / 2] = {};
    multiply<true, true>(sums, __shfl_sync(kWholeWarp, work.rows, 0));
    if (params_.args.transposed) stage_product<true>(sums);
    else stage_product<false>(sums);
  }

 private:
  // Finds the least N from `Low` to `High` that holds the rows.
  template <int Blocks, int Low, int High>
  MOE_DEVICE void linear_tile(int rows, int steps) {
    if constexpr (Low < High) {
      constexpr int kMiddle = (Low + High) / 16 * 8;
      if (rows <= kMiddle) linear_tile<Blocks, Low, kMiddle>(rows, steps);
      else linear_tile<Blocks, kMiddle + 8, High>(rows, steps);
    } else {
      float sums[Blocks][Low / 2] = {};
      if (params_.args.transposed) multiply<true, false>(sums, steps * kTileDepth);
      else multiply<false, false>(sums, steps * kTileDepth);
      stage_product<true>(sums);
    }
  }

  // An operand is transposed if the sum runs down the lines of its stage, and not along them.
  template <bool kTransposedMatrix, bool kTransposedSources, int Blocks, int Values>
  MOE_DEVICE void multiply(float (&sums)[Blocks][Values], int depth) {
    using Instruction = Wgmma<kDtype, 2 * Values, kTransposedSources, kTransposedMatrix>;
    constexpr int kAlong = 32, kDown = 16 * kTileRowBytes;  // the bytes from one wgmma to the next
    int previous = -1;
    MOE_NO_UNROLL
    for (; depth > 0; depth -= kTileDepth) {
      uint64_t stage = tile_descriptor(storage_.stage(params_, at_.stage())) | uint64_t(kBlockBytes / 16) << 16;
      uint64_t a = advanced(stage, warpgroup_ * Blocks * kBlockBytes), b = advanced(stage, 2 * Blocks * kBlockBytes);
      auto issue = [&](int k) {
        MOE_UNROLL
        for (int block = 0; block < Blocks; ++block) {
          Instruction::issue(advanced(a, block * kBlockBytes + k * (kTransposedMatrix ? kDown : kAlong)),
                             advanced(b, k * (kTransposedSources ? kDown : kAlong)), sums[block]);
        }
      };
      storage_.operands.wait(at_);
      pin_all(sums);
      wgmma_fence();
      // There are only three stages, so the last one goes back as soon as the tensor cores have something else to do.
      issue(0);
      wgmma_commit();
      wgmma_wait<1>();
      release(previous);
      issue(1), issue(2), issue(3);
      wgmma_commit();
      previous = at_.stage();
      at_.advance(params_.stages);
    }
    wgmma_wait<0>();
    pin_all(sums);
    release(previous);
  }

  // Every CTA of the cluster copies into the stage.
  MOE_DEVICE void release(int stage) {
    int lane = threadIdx.x % 32;
    if (stage >= 0 && lane < params_.tiling.cluster) cluster::arrive_on(storage_.operands.empty[stage], lane);
  }

  // The staging gets a row for each source if kBySource, and else one for each output.
  template <bool kBySource, int Blocks, int Values>
  MOE_DEVICE void stage_product(float (&sums)[Blocks][Values]) {
    Staging staging = storage_.staging(params_, kBySource ? 2 * Blocks * kBlock / 8 : Values / 4);
    int line = threadIdx.x % 8, half = threadIdx.x / 8 % 2, warp = threadIdx.x / 32 % 4;
    Barrier& full = storage_.staging_ring.acquire(staged_);
    MOE_UNROLL
    for (int block = 0; block < Blocks; ++block) {
      int eighth = (warpgroup_ * Blocks + block) * kBlock / 8 + 2 * warp + half;  // of the tile's outputs
      MOE_UNROLL
      for (int i = 0; i < Values / 4; ++i) {
        float const* four = sums[block] + 4 * i;
        uint32_t low = encode_pair<kDtype>(four[0], four[1]), high = encode_pair<kDtype>(four[2], four[3]);
        if constexpr (kBySource) {
          asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(
                           shared_address(&staging.at(line, eighth) + 8 * i * staging.packs)),
                       "r"(low), "r"(high)
                       : "memory");
        } else {
          asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(
                           shared_address(&staging.at(8 * eighth + line, i))),
                       "r"(low), "r"(high)
                       : "memory");
        }
      }
    }
    full.arrive();
    staged_.advance();
  }

  template <int Blocks, int Values>
  static MOE_DEVICE void pin_all(float (&sums)[Blocks][Values]) {
    MOE_UNROLL
    for (int block = 0; block < Blocks; ++block) pin(sums[block]);
  }

  Params const& params_;
  Storage& storage_;
  int warpgroup_;
  RuntimeCursor at_;
  Cursor<1> staged_;
};

}  // namespace moe_gate::experts
