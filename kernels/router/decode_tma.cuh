// The decode kernel's GEMM for a large weight and some dozens of tokens: the split kernel's mainloop, on 64 experts.
//
// Smaller tiles would read more from L2 than it can give. In the split kernel each cluster reads the whole weight,
// which is more than the SMs of its GPC can take in.
#pragma once

#include "router/decode_mainloop.cuh"
#include "router/split_mainloop.cuh"

namespace moe_gate {

constexpr int kTmaTileExperts = 64;

// Writes partial[token, split, expert], in rows of `Pitch` floats. The first warpgroup multiplies, and the last warp
// loads. Shared memory is the ring, and from 1024 bytes on the stages.
template <Dtype kOperands, bool kFloat32Weight, int AllExperts, int Pitch, int Tokens>
MOE_DEVICE void multiply_by_tma(Arguments const& args, CUtensorMap const& weight, CUtensorMap const& x,
                                DecodeSchedule const& schedule, DecodeWork const& work, int tiles_of_tokens,
                                char* shared) {
  using Mainloop = SplitMainloop<kOperands, kFloat32Weight>;
  constexpr int kThreads = 32 * kDecodeWarps;
  Tile tile = work.tile;
  int first_token = tile.row * Tokens, first_expert = tile.column * kTmaTileExperts;
  Mainloop mainloop{weight,
                    x,
                    *reinterpret_cast<SplitRing*>(shared),
                    shared + 1024,
                    schedule.stages,
                    kTmaTileExperts,
                    schedule.stage_bytes,
                    first_expert,
                    first_token,
                    work.begin / kTileDepth,
                    (work.end - work.begin + kTileDepth - 1) / kTileDepth};
  int lane = threadIdx.x % 32, warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp == kDecodeWarps - 1) {
    if (elect_one()) mainloop.initialize(1);
    __syncwarp();
    arrive_threads<1>(kThreads);
    wait_for_previous_kernel();
    if (elect_one()) mainloop.produce();
    return;
  }
  mainloop.prefetch_weight(args, AllExperts, work.prefetched / kTileDepth, tile.row, tiles_of_tokens, kThreads - 32);
  sync_threads<1>(kThreads);
  if (warp >= 4) return;
  wait_for_previous_kernel();

  float sums[Tokens / 2];
  mainloop.template consume<Tokens>(0, sums);
  int token = first_token + lane % 4 * 2, expert = first_expert + 16 * warp + Mainloop::row_of_lane();
  int stride = work.splits * Pitch;
  float* first = work.partial + token * stride + tile.split * Pitch + expert;
  MOE_UNROLL
  for (int i = 0; i < Tokens / 2; ++i) {
    int down = i / 4 * 8 + i % 2, across = i / 2 % 2 * 8;
    if (token + down < args.tokens && expert + across < Pitch) publish(first + down * stride + across, sums[i]);
  }
}

}  // namespace moe_gate
