// The GEMM of the split kernel: one tile of logits over one slice of the hidden dimension.
//
// The operands are swapped. Experts fill wgmma's fixed 64 rows, a warpgroup to each 64, and tokens its columns,
// which come in fine steps.
#pragma once

#include "common/tma.cuh"
#include "common/wgmma.cuh"

namespace moe_gate {

constexpr int kMaxStages = 32;

struct Pipeline {
  Barrier full[kMaxStages], empty[kMaxStages];
};

// A stage is a tile of the weight, [weight_rows, 64], followed by one of x, [tokens, 64]. With fewer than 64 weight
// rows left, wgmma reads on into whatever follows; that reaches only logits of experts that do not exist.
template <Dtype kOperands>
struct SplitMainloop {
  CUtensorMap const& weight;
  CUtensorMap const& x;
  Pipeline& pipeline;
  char* buffers;
  int stages, weight_rows, tokens;
  int first_expert, first_token;
  int first_step, steps;  // of 64 hidden elements

  // By one warp.
  MOE_DEVICE void initialize(int math_warpgroups) const {
    if (int stage = threadIdx.x % 32; stage < stages) {
      pipeline.full[stage].initialize(1);
      pipeline.empty[stage].initialize(math_warpgroups);
    }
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
    Cursor at;
    MOE_NO_UNROLL
    for (int step = 0; step < steps; ++step, at.advance(stages)) {
      if (step >= stages) pipeline.empty[at.stage].wait(at.phase ^ 1);
      Barrier& full = pipeline.full[at.stage];
      char* buffer = buffers + at.stage * stage_bytes();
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

    Cursor at;
    MOE_NO_UNROLL
    for (int step = 0, previous = 0; step < steps; ++step, previous = at.stage, at.advance(stages)) {
      char* buffer = buffers + at.stage * stage_bytes();
      uint64_t a = tile_descriptor(buffer + warpgroup * 64 * kTileRowBytes);
      uint64_t b = tile_descriptor(buffer + weight_rows * kTileRowBytes);
      pipeline.full[at.stage].wait(at.phase);
      cute::warpgroup_arrive();
      MOE_UNROLL
      for (int k = 0; k < kTileDepth / 16; ++k) wgmma<kOperands>(a + 2 * k, b + 2 * k, sums);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0 && threadIdx.x % 128 == 0) pipeline.empty[previous].arrive();
    }
    cute::warpgroup_wait<0>();
    pin(sums);
  }

 private:
  struct Cursor {
    int stage = 0, phase = 0;
    MOE_DEVICE void advance(int stages) {
      if (++stage == stages) stage = 0, phase ^= 1;
    }
  };

  MOE_DEVICE int stage_bytes() const { return (weight_rows + tokens) * kTileRowBytes; }
};

}  // namespace moe_gate
