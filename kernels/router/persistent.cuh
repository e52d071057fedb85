// Large batches on Hopper: the persistent CUTLASS GEMM.
#pragma once

// Only Hopper's mainloop and kernels: the umbrella headers bring every architecture's, and lengthen each build.
#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/builders/sm90_gmma_builder.inl>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_pingpong.hpp>

#include "common/scheduler.cuh"
#include "router/epilogue.cuh"
#include "router/gemm.cuh"
#include "router/terms.cuh"

namespace moe_gate {

// CUTLASS's mainloop over the terms of a float32 weight, [experts, kTerms * pitch]. Only the order of its tiles is
// ours: each tile of x comes three times running, and so from L2, to meet the same columns of each term.
template <class Mainloop>
struct TermsMainloop : Mainloop {
  struct Arguments : Mainloop::Arguments {
    int hidden;
  };

  template <class Problem>
  static typename Mainloop::Params to_underlying_arguments(Problem problem, Arguments const& args, void*) {
    auto params = Mainloop::to_underlying_arguments(problem, args, nullptr);
    cute::get<2>(problem) = args.hidden;
    params.tma_load_a = Mainloop::to_underlying_arguments(problem, args, nullptr).tma_load_a;
    return params;
  }

  template <class Problem>
  MOE_DEVICE auto load_init(Problem const& problem, typename Mainloop::Params const& params) const {
    using namespace cute;
    auto [x, weight] = Mainloop::load_init(problem, params);  // coordinates, as (rows, columns, row, step, batch)
    int steps = size<3>(x) / kTerms;
    auto by_term = [steps](auto const& tiles, auto term_stride) {
      auto order = make_layout(make_shape(Int<kTerms>{}, steps), make_stride(term_stride, stride<3>(tiles)));
      return make_tensor(tiles.data(), replace<3>(tiles.layout(), order));
    };
    return make_tuple(by_term(x, 0 * stride<3>(x)), by_term(weight, steps * stride<3>(weight)));
  }
};

template <class Rule, class Tiling, class Emitted>
cudaError_t launch_persistent(Queue queue, Arguments const& args, Residency const& schedule) {
  using Mainloop = typename Emitted::CollectiveMainloop;
  using Gemm = std::conditional_t<Rule::kFloat32Weight,
                                  cutlass::gemm::kernel::GemmUniversal<typename Emitted::ProblemShape, TermsMainloop<Mainloop>,
                                                                       typename Emitted::CollectiveEpilogue>,
                                  Emitted>;
  using Raster = typename Gemm::TileScheduler::RasterOrderOptions;
  constexpr int kCluster = cute::size(typename Gemm::ClusterShape{}), kParts = Tiling::kParts;
  // Parts stay in step only through a mainloop that is longer than its pipeline.
  if (kParts > 1 && args.hidden <= 64 * Gemm::DispatchPolicy::Stages) return cudaErrorInvalidValue;

  auto gemm = gemm_arguments<Rule, Gemm>(args);
  gemm.hw_info = {queue.device, schedule.ctas, schedule.ctas / kCluster};
  gemm.scheduler.raster_order = kParts > 1 ? Raster::AlongM : Raster::AlongN;
  if constexpr (Rule::kFloat32Weight) {
    int pitch = round_up(args.hidden, 64);
    auto const* weight = static_cast<float const*>(args.weight);
    MOE_TRY(launch_terms(queue, {weight, args.weight_stride, args.workspace, Rule::kExperts, args.hidden, pitch, true}));
    gemm.mainloop.ptr_B = static_cast<typename Gemm::ElementB const*>(args.workspace);
    gemm.mainloop.hidden = args.hidden;
    cute::get<0>(gemm.mainloop.dB) = cute::get<2>(gemm.problem_shape) = kTerms * pitch;
  }
  return launch_gemm<Rule, Tiling, Gemm>(queue, args, Gemm::to_underlying_arguments(gemm, nullptr));
}

}  // namespace moe_gate
