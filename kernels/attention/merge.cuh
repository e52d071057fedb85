// Joins the results of split keys. A split's weight is the softmax of the splits' log-sum-exps.
#pragma once

#include "attention/problem.cuh"
#include "common/dtype.cuh"
#include "common/online_softmax.cuh"

namespace moe_gate::attention {

constexpr int kMergeWarps = 4, kMostSplits = 32;

// A warp to each row. A lane holds one split's weight, and four of every 128 columns of the result.
template <Dtype kDtype>
__global__ void __launch_bounds__(32 * kMergeWarps) merge_kernel(__grid_constant__ Arguments const args) {
  using Splits = StridedRow<32, kMostSplits>;
  wait_for_previous_kernel();
  int row = blockIdx.x * kMergeWarps + threadIdx.x / 32, lane = Splits::lane();
  int64_t rows = args.output_rows();
  if (row >= rows) return;
  int token = row / args.heads(), batch = token / args.length();
  int in_lse = (batch * args.heads() + row % args.heads()) * args.length() + token % args.length();

  float lse[] = {lane < args.splits ? args.partial_lse[lane * rows + in_lse] : -INFINITY}, weight;
  OnlineSoftmax softmax;
  softmax.update<Splits>(lse, [&](int, float term) { weight = term; });
  softmax.finish<Splits>();
  weight *= softmax.sum == 0.f ? 0.f : reciprocal(softmax.sum);
  if (args.lse && lane == 0) args.lse[in_lse] = softmax.log_sum_exp();

  for (int first = 0; first < args.value_dim(); first += 128) {
    bool within_head = first + 4 * lane < args.value_dim();
    int64_t at = int64_t(row) * args.value_dim() + (within_head ? first + 4 * lane : 0);
    float sums[4] = {};
#pragma unroll 8
    for (int split = 0; split < args.splits; ++split) {
      auto part = *reinterpret_cast<Vector<4> const*>(args.partial_out + split * rows * args.value_dim() + at);
      float factor = __shfl_sync(kWholeWarp, weight, split);
      MOE_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += factor * part.at[i];
    }
    uint2 pairs{encode_pair<kDtype>(sums[0], sums[1]), encode_pair<kDtype>(sums[2], sums[3])};
    if (within_head) *reinterpret_cast<uint2*>(static_cast<uint16_t*>(args.out) + at) = pairs;
  }
}

}  // namespace moe_gate::attention
