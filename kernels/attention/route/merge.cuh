// Merges the sorted lists that the splits of the keys have made for each query.
#pragma once

#include "attention/route/problem.cuh"

namespace moe_gate::attention::route {

constexpr int kMergeWarps = 4, kListsPerLane = 4;

// A warp takes a query. In each round the best of the lists' heads is chosen, and its list moves on.
__global__ void __launch_bounds__(32 * kMergeWarps) merge_kernel(__grid_constant__ Arguments const args) {
  int64_t row = blockIdx.x * kMergeWarps + threadIdx.x / 32;
  wait_for_previous_kernel();
  if (row >= args.output_rows()) return;
  Choice const* lists = args.partial + row * args.splits * args.top_k;
  int taken[kListsPerLane] = {};
  for (int round = 0; round < args.top_k; ++round) {
    Choice heads[kListsPerLane], mine = {};
    MOE_UNROLL
    for (int i = 0; i < kListsPerLane; ++i) {
      int split = 32 * i + threadIdx.x % 32;
      heads[i] = split < args.splits ? lists[split * args.top_k + taken[i]] : Choice{};
      if (heads[i].precedes(mine)) mine = heads[i];
    }
    unsigned high = __reduce_max_sync(kWholeWarp, mine.high);
    Choice best{__reduce_max_sync(kWholeWarp, mine.high == high ? mine.low : 0u), high};
    MOE_UNROLL
    for (int i = 0; i < kListsPerLane; ++i) taken[i] += !best.precedes(heads[i]);
    if (threadIdx.x % 32 == 0) args.blocks[row * args.top_k + round] = best.id();
  }
}

}  // namespace moe_gate::attention::route
