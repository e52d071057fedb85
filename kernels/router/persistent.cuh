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

namespace moe_gate {

template <class Rule, class Tiling, class Gemm>
cudaError_t launch_persistent(Queue queue, Arguments const& args, Residency const& schedule) {
  using Raster = typename Gemm::TileScheduler::RasterOrderOptions;
  constexpr int kCluster = cute::size(typename Gemm::ClusterShape{}), kParts = Tiling::kParts;
  // Parts stay in step only through a mainloop that is longer than its pipeline.
  if (kParts > 1 && args.hidden <= 64 * Gemm::DispatchPolicy::Stages) return cudaErrorInvalidValue;

  auto gemm = gemm_arguments<Rule, Gemm>(args);
  gemm.hw_info = {queue.device, schedule.ctas, schedule.ctas / kCluster};
  gemm.scheduler.raster_order = kParts > 1 ? Raster::AlongM : Raster::AlongN;
  return launch_gemm<Rule, Tiling, Gemm>(queue, args, Gemm::to_underlying_arguments(gemm, nullptr));
}

}  // namespace moe_gate
