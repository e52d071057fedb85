// The GEMM of the split kernel: one tile of logits over one slice of the hidden dimension.
//
// The operands are swapped. Experts fill wgmma's fixed 64 rows, a warpgroup to each 64, and tokens its columns,
// which come in fine steps.
#pragma once

#include "common/pipeline.cuh"
#include "common/tma.cuh"
#include "common/wgmma.cuh"

namespace moe_gate {

using SplitRing = Ring<32>;

// A stage is a tile of the weight, [weight_rows, 64], followed by one of x, [tokens, 64]. With fewer than 64 weight
// rows left, wgmma reads on into whatever follows; that reaches only logits of experts that do not exist.
template <Dtype kOperands>
struct SplitMainloop {
  CUtensorMap const& weight;
  CUtensorMap const& x;
  SplitRing& ring;
  char* buffers;
  int stages, weight_rows, tokens;
  int first_expert, first_token;
  int first_step, steps;  // of 64 hidden elements

  // By one warp.
  MOE_DEVICE void initialize(int math_warpgroups) const {
    if (int stage = threadIdx.x % 32; stage < stages) ring.initialize_stage(stage, math_warpgroups);
    Barrier::publish();
    __syncwarp();
  }

  // Pulls the weight into L2, sharing the steps among `tiles` tiles of tokens. L2 is coherent, so unlike a read this
  // is safe while the previous kernel may still be writing the weight.
  MOE_DEVICE void prefetch_weight(int tile, int tiles) const {
    MOE_NO_UNROLL
    for (int step = tile; step < steps; step += tiles) {
      prefetch_tile(weight, first_expert, (first_step + step) * kTileDepth);
    }
  }

  // By one thread.
  MOE_DEVICE void produce() const {
    RuntimeCursor at;
    MOE_NO_UNROLL
    for (int step = 0; step < steps; ++step, at.advance(stages)) {
      Barrier& full = step < stages ? ring.full[step] : ring.acquire(at);
      char* buffer = buffers + at.stage() * stage_bytes();
      int column = (first_step + step) * kTileDepth;
      full.arrive_expecting(stage_bytes());
      load_tile(buffer + weight_rows * kTileRowBytes, x, first_token, column, full);
      load_tile(buffer, weight, first_expert, column, full);
    }
  }

  // By each math warpgroup. Value 4j + 2h + c of a thread is expert 16 warp + lane / 4 + 8h, token 8j + 2 (lane % 4) +
  // c.
  template <int Tokens>
  MOE_DEVICE void consume(int warpgroup, float (&sums)[Tokens / 2]) const {
    MOE_UNROLL
    for (int i = 0; i < Tokens / 2; ++i) sums[i] = 0.f;
    pin(sums);

    RuntimeCursor at, previous;
    MOE_NO_UNROLL
    for (int step = 0; step < steps; ++step, previous = at, at.advance(stages)) {
      char* buffer = buffers + at.stage() * stage_bytes();
      uint64_t a = tile_descriptor(buffer + warpgroup * 64 * kTileRowBytes);
      uint64_t b = tile_descriptor(buffer + weight_rows * kTileRowBytes);
      ring.wait(at);
      cute::warpgroup_arrive();
      MOE_UNROLL
      for (int k = 0; k < kTileDepth / 16; ++k) wgmma<kOperands>(a + 2 * k, b + 2 * k, sums);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0) ring.release<128>(previous);
    }
    cute::warpgroup_wait<0>();
    pin(sums);
  }

 private:
  MOE_DEVICE int stage_bytes() const { return (weight_rows + tokens) * kTileRowBytes; }
};

}  // namespace moe_gate
