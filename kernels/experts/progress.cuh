// Lets the down projection begin on the SMs that the up projection has left, while others still work on it. Where
// memory is the limit, the card then streams weights without a pause from the first tile to the last.
//
// The up projection counts each expert's finished rows, and a tile of the down projection waits for its own expert
// alone. The down projection is launched only once all CTAs of the up projection run, so that wait always ends.
#pragma once

#include "common/dynamic_scheduler.cuh"

namespace moe_gate::experts {

// Whether a kernel counts and awaits finished rows. The one with the rows on M has no registers to spare for that.
template <class Format>
constexpr bool kTakesProgress = Format::kIsQuantized && !Format::kHasRowsOnM;

// The launch that prepares a GEMM's activations fills it with zeros.
struct Progress {
  static constexpr int kCountingWarps = 4;

  Tickets::Counters up_tickets, down_tickets;
  int finished[1];  // for each expert: its rows, times the warps and the tiles of outputs that have stored them

  static constexpr int words(int experts) { return sizeof(Progress) / 4 - 1 + experts; }

  // By each of the warps that have stored a tile.
  MOE_DEVICE void count(int expert, int rows) {
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(finished + expert), "r"(rows) : "memory");
  }

  // Afterwards the expert's activations can be read, by TMA too.
  MOE_DEVICE void wait(int expert, int rows, int tiles) const {
    int count;
    do asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(finished + expert) : "memory");
    while (count < rows * tiles * kCountingWarps);
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }
};

}  // namespace moe_gate::experts
