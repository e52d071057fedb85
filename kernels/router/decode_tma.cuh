// The decode kernel's GEMM for a large weight and some dozens of tokens: the split kernel's mainloop, on 64 experts.
//
// Smaller tiles would read more from L2 than it can give. In the split kernel each cluster reads the whole weight,
// which is more than the SMs of its GPC can take in.
#pragma once

#include "router/decode_mainloop.cuh"
#include "router/split_mainloop.cuh"

namespace moe_gate {

constexpr int kTmaTileExperts = 64;

// Only a kernel that has tiles of kTmaTileExperts takes the maps: more parameters delay a launch.
struct DecodeTmaParams : DecodeParams {
  CUtensorMap weight, x;
};

// The first warpgroup multiplies, and the last warp loads. Shared memory is the ring, and from 1024 bytes on the
// stages. As in the split kernel, the last tiles are moved back to end with their matrices.
template <Dtype kOperands, bool kFloat32Weight, int AllExperts, int Tokens>
MOE_DEVICE void multiply_by_tma(DecodeTmaParams const& params, char* shared) {
  using Mainloop = SplitMainloop<kOperands, kFloat32Weight>;
  constexpr int kThreads = 32 * kDecodeWarps;
  DecodeWork<AllExperts, Tokens, kTmaTileExperts> work(params);
  int token_lines = params.schedule.token_lines;
  int tokens_back = most(0, work.first_token + token_lines - params.args.tokens);
  int experts_back = most(0, work.first_expert + kTmaTileExperts - int(work.kPitch));
  Mainloop mainloop{params.weight,
                    params.x,
                    *reinterpret_cast<SplitRing*>(shared),
                    shared + 1024,
                    params.schedule.stages,
                    kTmaTileExperts,
                    params.schedule.stage_bytes,
                    params.schedule.stage_bytes - (Tokens - token_lines) * kTileRowBytes,
                    work.first_expert - experts_back,
                    work.first_token - tokens_back,
                    int(unsigned(work.begin) / kTileDepth),
                    (work.length + kTileDepth - 1) / kTileDepth};
  int lane = threadIdx.x % 32, warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp == kDecodeWarps - 1) {
    if (elect_one()) mainloop.initialize(1);
    __syncwarp();
    arrive_threads<1>(kThreads);
    wait_for_previous_kernel();
    if (elect_one()) mainloop.produce();
    return;
  }
  mainloop.prefetch_weight(params.args, AllExperts, params.prefetched / kTileDepth, work.row,
                           params.tiles / work.kColumns, kThreads - 32);
  sync_threads<1>(kThreads);
  if (warp >= 4) return;
  wait_for_previous_kernel();

  int token = lane % 4 * 2 - tokens_back, expert = 16 * warp + Mainloop::row_of_lane() - experts_back;
  unsigned new_tokens = token_lines - tokens_back;
  float* first = work.partial(params, token, expert);
  compute_now(first);
  float sums[1][Tokens / 2] = {};
  mainloop.template consume<Tokens>(Tokens, 0, sums);
  MOE_UNROLL
  for (int i = 0; i < Tokens / 2; ++i) {
    int down = i / 4 * 8 + i % 2, across = i / 2 % 2 * 8;
    publish_if((unsigned(token + down) < new_tokens) & (expert + across >= 0),
               first + down * (gridDim.x * work.kPitch) + across, sums[0][i]);
  }
}

}  // namespace moe_gate
