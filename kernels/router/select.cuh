// The rule on logits in global memory, for any card from sm_80 on.
#pragma once

#include "common/scheduler.cuh"
#include "router/selector.cuh"

namespace moe_gate {

template <class Rule>
struct SelectKernel {
  static constexpr int kLanes = lanes_for(Rule::kExperts, 16);
  using Row =
      std::conditional_t<lanes_fit_groups<Rule>(kLanes), LoadedRow<Rule, kLanes>, StridedRow<kLanes, Rule::kExperts>>;
  using Tables = ExpertTables<Rule, Row::kColumns>;
  using Select = Selector<Rule, Row, Tables>;
  using Scheduler = StaticPersistentScheduler;
  // Two warps keep 4096 experts within the 99 KB of the smallest cards.
  static constexpr int kWarps = Rule::kExperts > 2048 ? 2 : 4, kTokens = kWarps * Row::kRowsPerWarp;

  struct Shared {
    Tables tables;
    typename Select::Scratch scratch[kWarps];
  };

  static MOE_HOST_DEVICE TileGrid grid(Arguments const& args) { return {ceil_div(args.tokens, kTokens)}; }

  static MOE_DEVICE void run(Arguments const& args, Shared& shared) {
    ThreadGroup group{int(threadIdx.x), 32 * kWarps};
    Alone alone;
    Select selector(args, shared.tables, shared.scratch, group, alone);
    wait_for_previous_kernel();
    shared.tables.fill(args, 0, group);
    __syncthreads();

    for (Scheduler work(grid(args), blockIdx.x, gridDim.x); work.valid(); work.advance()) {
      int64_t token = int64_t(work.tile().row) * kTokens + threadIdx.x / Row::kLanes;
      float z[Row::kValues];
      with_codec(args.x_dtype, [&](auto codec) {
        MOE_UNROLL
        for (int i = 0; i < Row::kValues; ++i) {
          bool present = token < args.tokens && Row::within(i, 0, Rule::kExperts);
          z[i] = present ? load(codec, args.x, token * args.x_stride + Row::column(i)) : 0.f;
        }
      });
      selector.route(z, token);
    }
    selector.write_record(blockIdx.x, [] { __syncthreads(); });
  }
};

template <class Rule>
__global__ void __launch_bounds__(32 * SelectKernel<Rule>::kWarps)
    select_kernel(__grid_constant__ Arguments const args) {
  extern __shared__ __align__(16) char shared[];
  SelectKernel<Rule>::run(args, *reinterpret_cast<typename SelectKernel<Rule>::Shared*>(shared));
}

template <class Rule>
cudaError_t launch_select(Queue queue, Arguments const& args, Residency const& schedule) {
  using Kernel = SelectKernel<Rule>;
  int ctas = Kernel::Scheduler::ctas(Kernel::grid(args), schedule.ctas);
  MOE_TRY(launch<select_kernel<Rule>>({ctas, 32 * Kernel::kWarps, sizeof(typename Kernel::Shared)}, queue, args));
  return launch_totals<Rule>(queue, args, ctas);
}

}  // namespace moe_gate
