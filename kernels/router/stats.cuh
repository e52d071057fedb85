// Expert counts and the two losses, summed in a fixed order.
//
// Each group of selecting threads leaves a record of partial sums for its tokens, and a small kernel adds them up.
#pragma once

#include "common/row.cuh"
#include "router/arguments.cuh"

namespace moe_gate {

// moe_gate/cuda/router/forward.py sizes the workspace from these two layouts.
template <int Experts>
struct Record {
  float shares[Experts];
  int counts[Experts];
  float z_squares;
  int tokens;
};

template <int Experts>
struct Records {
  static constexpr int kSlices = ceil_div(Experts, 32);
  unsigned arrivals;        // of the slices in `total_kernel`; the first record's writer zeroes it
  float balances[kSlices];  // each slice's part of the balance loss

  MOE_DEVICE Record<Experts>& operator[](int64_t index) { return reinterpret_cast<Record<Experts>*>(this + 1)[index]; }
};

// A warp's sums over its tokens, in shared memory.
template <int Columns>
struct WarpSums {
  float shares[Columns];
  float z_squares;
  int tokens;
};

// A warp's sums over its tokens, in registers.
template <class Row>
class RunningSums {
  // Adding two rows also deals their columns out between the lanes that held them, while the count is even.
  static constexpr int kept(int values, int lanes) {
    return lanes == 32 ? values : kept(values % 2 ? values : values / 2, 2 * lanes);
  }
  static constexpr int kKept = kept(Row::kValues, Row::kLanes);

 public:
  MOE_DEVICE void add_shares(float (&shares)[Row::kValues]) { fold<Row::kLanes>(shares); }

  MOE_DEVICE void add_token(float log_sum_exp) {
    z_squares_ = __fmaf_rn(log_sum_exp, log_sum_exp, z_squares_);
    ++tokens_;
  }

  MOE_DEVICE void store(WarpSums<Row::kColumns>& sums) const {
    int first = 0, values = Row::kValues;
    bool copy = false;  // another lane holds the same sums
    MOE_UNROLL
    for (int step = Row::kLanes; step < 32; step *= 2) {
      if (values % 2) copy |= bool(threadIdx.x & step);
      else values /= 2, first += threadIdx.x & step ? values : 0;
    }
    MOE_UNROLL
    for (int i = 0; i < kKept; ++i) {
      if (!copy) sums.shares[Row::column(first + i)] = shares_[i];
    }
    float z_squares = StridedRow<32, 32>::sum(Row::lane() == 0 ? z_squares_ : 0.f);
    int tokens = __reduce_add_sync(kWholeWarp, Row::lane() == 0 ? tokens_ : 0);
    if (threadIdx.x % 32 == 0) sums.z_squares = z_squares, sums.tokens = tokens;
  }

 private:
  template <int Step, int N>
  MOE_DEVICE void fold(float (&values)[N]) {
    if constexpr (Step == 32) {
      MOE_UNROLL
      for (int i = 0; i < N; ++i) shares_[i] += values[i];
    } else if constexpr (N % 2) {
      MOE_UNROLL
      for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(kWholeWarp, values[i], Step);
      fold<2 * Step>(values);
    } else {
      bool upper = threadIdx.x & Step;
      float half[N / 2];
      MOE_UNROLL
      for (int i = 0; i < N / 2; ++i) {
        float low = values[i], high = values[i + N / 2];
        half[i] = (upper ? high : low) + __shfl_xor_sync(kWholeWarp, upper ? low : high, Step);
      }
      fold<2 * Step>(half);
    }
  }

  float shares_[kKept] = {};
  float z_squares_ = 0.f;
  int tokens_ = 0;
};

// True in all threads of the last CTA to arrive, which then sees what the others stored before arriving.
MOE_DEVICE bool arrives_last(unsigned* counter) {
  __syncthreads();
  unsigned before = 0;
  if (threadIdx.x == 0)
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return __syncthreads_or(threadIdx.x == 0 && before == gridDim.x - 1);
}

struct TotalParams {
  Statistics stats;
  int records, top_k;
};

// A CTA totals a slice of 32 experts: lane l takes an expert, and warp w every 32nd record.
template <int Experts>
__global__ void __launch_bounds__(1024) total_kernel(__grid_constant__ TotalParams const params) {
  using Warp = StridedRow<32, 32>;
  struct Sums {
    float share, z_squares;
    unsigned count, tokens;
  };
  __shared__ Sums partial[32][32];
  auto& records = *reinterpret_cast<Records<Experts>*>(params.stats.records);
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32, expert = blockIdx.x * 32 + lane;
  auto add = [](Sums& a, Sums b) {
    a = {a.share + b.share, a.z_squares + b.z_squares, a.count + b.count, a.tokens + b.tokens};
  };
  wait_for_previous_kernel();

  Sums sums{};
#pragma unroll 8
  for (int r = warp; r < params.records; r += 32) {
    auto const& record = records[r];
    int e = least(expert, Experts - 1);
    add(sums, {record.shares[e], record.z_squares, unsigned(record.counts[e]), unsigned(record.tokens)});
  }
  partial[warp][lane] = sums;
  __syncthreads();

  if (warp == 0) {
    MOE_UNROLL
    for (int w = 1; w < 32; ++w) add(sums, partial[w][lane]);
    float tokens = fmaxf(sums.tokens, 1.f), share = sums.share / tokens;
    if (expert < Experts) params.stats.counts[expert] = sums.count, params.stats.shares[expert] = share;
    float balance = Warp::sum(expert < Experts ? sums.count / (tokens * params.top_k) * share : 0.f) * Experts;
    if (lane == 0) *(gridDim.x == 1 ? params.stats.balance : &records.balances[blockIdx.x]) = balance;
    if (expert == 0) *params.stats.z = sums.z_squares / tokens;
  }
  if (gridDim.x > 1 && arrives_last(&records.arrivals) && warp == 0) {
    float balance = 0.f;
    for (int slice = lane; slice < Records<Experts>::kSlices; slice += 32) balance += __ldcg(&records.balances[slice]);
    balance = Warp::sum(balance);
    if (lane == 0) *params.stats.balance = balance;
  }
}

// Follows a forward kernel that wrote `records` records, if statistics were asked for.
template <class Rule>
cudaError_t launch_totals(Queue queue, Arguments const& args, int records) {
  if (!args.stats.records) return cudaSuccess;
  Geometry geometry{Records<Rule::kExperts>::kSlices, 1024};
  return launch<total_kernel<Rule::kExperts>>(geometry, queue, TotalParams{args.stats, records, Rule::kTopK});
}

}  // namespace moe_gate
