// What the emitted GEMM needs on Hopper, and the order in which it loads its operands.
#pragma once

// Only Hopper's mainloop and kernels: the umbrella headers bring every architecture's, and lengthen each build.
#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/builders/sm90_gmma_builder.inl>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_pingpong.hpp>

#include "router/epilogue.cuh"

namespace moe_gate {

// CUTLASS's mainloop, with our order of loads: see token_loads.cuh. The terms of a float32 weight are a matrix of
// [experts, kTerms * pitch]. Each tile of x then comes three times running, and so from L2, to meet each term.
template <class Mainloop, class Tiling, int Terms>
struct RouterMainloop : Mainloop {
  template <class Problem>
  MOE_DEVICE auto load_init(Problem const& problem, typename Mainloop::Params const& params) const {
    return cute::append(Mainloop::load_init(problem, params), problem);
  }

  // Each CTA of a cluster copies its share of the rows of a tile that they all need.
  template <class Inputs, class Coordinate, class Steps>
  MOE_DEVICE void load(typename Mainloop::Params const& params, typename Mainloop::MainloopPipeline pipeline,
                       typename Mainloop::PipelineState state, Inputs const& inputs, Coordinate const& tile, Steps,
                       int steps, int /*thread*/, uint32_t rank, typename Mainloop::TensorStorage& stages) {
    constexpr int kTokens = Tiling::kTokens, kExperts = Tiling::kExperts, kDepth = Tiling::kDepth;
    constexpr int kAcross = Tiling::kAcross, kParts = Tiling::kParts;
    static_assert(kAcross == 1 || kParts == 1);
    if (!elect_one()) return;
    int tokens = cute::get<2, 0>(inputs), columns = cute::get<2, 2>(inputs);
    int x_row = rank % kParts * (kTokens / kParts), weight_row = rank % kAcross * (kExperts / kAcross);
    int first_token = TokenTile::from_end(cute::get<0>(tile), kTokens, tokens).first;
    int first_expert = cute::get<1>(tile) * kExperts;
    Eviction eviction = Terms == 1 ? token_eviction(tokens, columns) : Eviction::kNormal;
    MOE_NO_UNROLL
    for (unsigned step = 0; step < steps; ++step, ++state) {
      int column = step / Terms * kDepth;
      pipeline.producer_acquire(state);
      auto& full = *pipeline.producer_get_barrier(state);
      load_tile(stages.smem_A.data() + (state.index() * kTokens + x_row) * kDepth,
                params.tma_load_a.get_tma_descriptor(), first_token + x_row, column, full, eviction, all_of(kParts));
      load_tile(stages.smem_B.data() + (state.index() * kExperts + weight_row) * kDepth,
                params.tma_load_b.get_tma_descriptor(), first_expert + weight_row,
                step % Terms * (columns / Terms) + column, full, Eviction::kNormal, all_of(kAcross));
    }
  }

 private:
  static MOE_HOST_DEVICE constexpr uint16_t all_of(int ctas) { return ctas > 1 ? (1 << ctas) - 1 : 0; }
};

template <class Rule, class Tiling, class Emitted>
using GemmFor = cutlass::gemm::kernel::GemmUniversal<
    typename Emitted::ProblemShape,
    RouterMainloop<typename Emitted::CollectiveMainloop, Tiling, Rule::kFloat32Weight ? kTerms : 1>,
    typename Emitted::CollectiveEpilogue>;

}  // namespace moe_gate
