// The rule on logits in global memory, for any card from sm_80 on.
#pragma once

#include "common/scheduler.cuh"
#include "router/selector.cuh"

namespace moe_gate {

// `x` starts on 16 bytes, and its rows follow each other.
template <class Rule>
struct SelectKernel {
  static constexpr int kExperts = Rule::kExperts, kLanes = lanes_for(kExperts, 16);
  using Row = std::conditional_t<lanes_fit_groups<Rule>(kLanes) || kExperts % 4 == 0, LoadedRow<Rule, kLanes>,
                                 StridedRow<kLanes, kExperts>>;
  using Tables = ExpertTables<Rule, Row::kColumns>;
  using Select = Selector<Rule, Row, Tables>;
  using Scheduler = StaticPersistentScheduler;
  static constexpr int N = Row::kValues, kWidth = Row::kVector;
  // Two warps keep 4096 experts within the 99 KB of the smallest cards.
  static constexpr int kWarps = kExperts > 2048 ? 2 : 4, kTokens = kWarps * Row::kRowsPerWarp;

  struct Shared {
    Tables tables;
    typename Select::Scratch scratch[kWarps];
  };

  static MOE_HOST_DEVICE TileGrid grid(Arguments const& args) { return {ceil_div(args.tokens, kTokens)}; }

  static MOE_DEVICE void run(Arguments const& args, Shared& shared) {
    ThreadGroup group{int(threadIdx.x), 32 * kWarps};
    Alone alone;
    Select selector(args, shared.tables, shared.scratch, group, alone);
    Scheduler work(grid(args), blockIdx.x, gridDim.x);
    // From the end, since the logits that were written last are those that L2 still holds.
    auto token = [&] { return (grid(args).rows - 1 - work.tile().row) * kTokens + int(threadIdx.x) / kLanes; };
    Tables::prefetch(args, threadIdx.x);
    wait_for_previous_kernel();

    // The first logits and the biases are on their way together.
    float z[N];
    read(args, token(), z);
    shared.tables.template fill<32 * kWarps>(args, 0, group);
    __syncthreads();
    while (true) {
      selector.route(z, token());
      if (work.advance(); !work.valid()) break;
      read(args, token(), z);
    }
    selector.write_record(blockIdx.x, [] { __syncthreads(); });
  }

 private:
  // A token past the end of the batch reads the last row.
  static MOE_DEVICE void read(Arguments const& args, int token, float (&z)[N]) {
    with_codec(args.x_dtype, [&](auto codec) {
      using Bits = typename decltype(codec)::Bits;
      int64_t index = least(token, args.tokens - 1);
      Bits const* row = static_cast<Bits const*>(args.x) + index * kExperts + Row::column(0);
      MOE_UNROLL
      for (int i = 0; i < N; i += kWidth) {
        Vector<kWidth, Bits> part{};
        if (Row::within(i, 0, kExperts)) part = *reinterpret_cast<decltype(part) const*>(row + Row::first_column(i));
        MOE_UNROLL
        for (int j = 0; j < kWidth; ++j) z[i + j] = codec.decode(part.at[j]);
      }
    });
  }
};

// Inference has its own kernel, whose fewer registers let more warps share an SM.
template <class Rule, bool kInference>
__global__ void __launch_bounds__(32 * SelectKernel<Rule>::kWarps)
    select_kernel(__grid_constant__ Arguments const args) {
#ifdef __CUDA_ARCH__  // or the host's pass would instantiate the whole kernel too
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<typename SelectKernel<Rule>::Shared*>(memory);
  if constexpr (kInference) SelectKernel<Rule>::run(args.for_inference(), shared);
  else SelectKernel<Rule>::run(args, shared);
#endif
}

template <class Rule>
cudaError_t launch_select(Queue queue, Arguments const& args, Residency const& schedule) {
  using Kernel = SelectKernel<Rule>;
  int ctas = Kernel::Scheduler::ctas(Kernel::grid(args), schedule.ctas);
  Geometry geometry{ctas, 32 * Kernel::kWarps, sizeof(typename Kernel::Shared)};
  if constexpr (!Rule::kHistogram) {
    if (args.is_inference()) return launch<select_kernel<Rule, true>>(geometry, queue, args);
  }
  MOE_TRY((launch<select_kernel<Rule, false>>(geometry, queue, args)));
  return launch_totals<Rule>(queue, args, ctas);
}

}  // namespace moe_gate
