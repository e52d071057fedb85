// The two warpgroups that multiply. Each has half of a tile's blocks, leaves its product in shared memory for the
// epilogue's warps, and goes straight on to the next tile. Where each has a part of its own they take turns with the
// staging, so one runs a little ahead, and keeps the tensor cores busy while the other stages.
//
// A sum runs in one order whatever the tile's shape, so a row gets the same bits in any batch.
#pragma once

#include "common/cluster.cuh"
#include "common/wgmma_chain.cuh"
#include "experts/storage.cuh"

namespace moe_gate::experts {

template <bool kTransposed>
MOE_DEVICE void store_matrices(uint32_t line, uint4 pairs) {
#define MOE_STORE_MATRICES(order)                                                                                     \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" order ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(line), "r"(pairs.x), \
               "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)                                                               \
               : "memory")
  if constexpr (kTransposed) MOE_STORE_MATRICES(".trans");
  else MOE_STORE_MATRICES("");
#undef MOE_STORE_MATRICES
}

MOE_DEVICE void store_two_transposed(uint32_t line, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(line), "r"(first), "r"(second)
               : "memory");
}

template <Dtype kDtype, Form kForm>
class Mainloop {
 public:
  MOE_DEVICE Mainloop(Params const& params, Storage& storage, int warpgroup)
      : params_(params), storage_(storage), warpgroup_(warpgroup), staged_{unsigned(warpgroup % kParts<kForm>)} {}

  MOE_DEVICE void run(Work const& work) {
    int rows = __shfl_sync(kWholeWarp, work.rows, 0);
    if constexpr (kForm == Form::kOuter) {
      float sums[kOwn][kMostRows / 2] = {};
      multiply<true, true>(sums, rows);
      with_constant(params_.args.transposed, [&](auto by_source) { stage_product<by_source>(sums); });
    } else {
      linear<8, kForm == Form::kNarrow ? kRowGroup : kMostRows>(rows);
    }
  }

 private:
  static constexpr int kOwn = kBlocks<kForm> / 2;

  // Finds the least N from `Low` to `High` that holds the rows.
  template <int Low, int High>
  MOE_DEVICE void linear(int rows) {
    if constexpr (Low < High) {
      constexpr int kMiddle = (Low + High) / 16 * 8;
      if (rows <= kMiddle) linear<Low, kMiddle>(rows);
      else linear<kMiddle + 8, High>(rows);
    } else {
      float sums[kOwn][Low / 2] = {};
      if (params_.args.transposed) multiply<true, false>(sums, params_.args.inputs);
      else multiply<false, false>(sums, params_.args.inputs);
      stage_product<true>(sums);
    }
  }

  // An operand is transposed if the sum runs down the lines of its stage, and not along them.
  template <bool kTransposedMatrix, bool kTransposedSources, int Values>
  MOE_DEVICE void multiply(float (&sums)[kOwn][Values], int depth) {
    auto issue = [&](uint64_t stage, int k) {
      auto start = [&](bool transposed) { return k * (transposed ? 16 * kTileRowBytes : 32); };
      uint64_t sources = advanced(stage, kBlocks<kForm> * kBlockBytes + start(kTransposedSources));
      MOE_UNROLL
      for (int block = 0; block < kOwn; ++block) {
        uint64_t matrix = advanced(stage, (warpgroup_ * kOwn + block) * kBlockBytes + start(kTransposedMatrix));
        Wgmma<kDtype, 2 * Values, kTransposedSources, kTransposedMatrix>::issue(matrix, sources, sums[block]);
      }
    };
    int previous = -1;
    MOE_NO_UNROLL
    for (; depth > 0; depth -= kTileDepth) {
      uint64_t stage = tile_descriptor(storage_.stage(params_, at_.stage())) | uint64_t(kBlockBytes / 16) << 16;
      storage_.operands.wait(at_);
      pin_all(sums);
      wgmma_fence();
      // There are few stages, so the last one goes back as soon as the tensor cores have something else to do.
      issue(stage, 0);
      wgmma_commit();
      wgmma_wait<1>();
      release(previous);
      MOE_UNROLL
      for (int k = 1; k < kTileDepth / 16; ++k) {
        if (kForm != Form::kOuter || 16 * k < depth) issue(stage, k);
      }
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

  // A staging gets a row for each source if kBySource, and else one for each output.
  template <bool kBySource, int Values>
  MOE_DEVICE void stage_product(float (&sums)[kOwn][Values]) {
    Staging staging = storage_.staging(params_, staged_);
    Cursor<2> last{staged_.count - params_.stagings};  // to lie in this staging
    storage_.parts.empty[last.stage()].wait(last.parity());
    // Each store is four 8 by 8 matrices, 16 outputs by 16 sources, and a lane names one line of one of them.
    int line = threadIdx.x % 8, later_sources = threadIdx.x / 16 % 2;
    MOE_UNROLL
    for (int block = 0; block < kOwn; ++block) {
      int eighth = (kOwn == 1 ? warpgroup_ : block) * kBlock / 8 + threadIdx.x / 32 % 4 * 2 + threadIdx.x / 8 % 2;
      MOE_UNROLL
      for (int i = 0; i < Values / 4; i += 2) {
        auto pair = [&](int j) {
          return encode_pair<kDtype>(sums[block][4 * i + 2 * j], sums[block][4 * i + 2 * j + 1]);
        };
        uint32_t target =
            shared_address(kBySource ? &staging.at(8 * later_sources + line, eighth) + 8 * i * Staging::kPacks
                                     : &staging.at(8 * eighth + line, i + later_sources));
        if (4 * i + 4 < Values) store_matrices<kBySource>(target, {pair(0), pair(1), pair(2), pair(3)});
        else store_two_transposed(target, pair(0), pair(1));
      }
    }
    storage_.parts.full[staged_.stage()].arrive();
    staged_.count += kParts<kForm>;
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
  Cursor<2> staged_;
};

}  // namespace moe_gate::experts
