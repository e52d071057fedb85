// Large batches: the persistent CUTLASS GEMM, with tokens on M and experts on N, and our node as its epilogue.
#pragma once

// Only Hopper's mainloop and kernels: the umbrella headers bring every architecture's, and lengthen each build.
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/builders/sm90_gmma_builder.inl>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_pingpong.hpp>

#include "common/scheduler.cuh"
#include "router/evt_node.cuh"

namespace moe_gate {

template <class Gemm>
__global__ void __launch_bounds__(Gemm::MaxThreadsPerBlock, 1)
    persistent_kernel(__grid_constant__ typename Gemm::Params const params) {
  extern __shared__ __align__(1024) char shared[];
  Gemm{}(params, shared);
}

template <class Rule, class Tiling, class Gemm>
cudaError_t launch_persistent(Arguments const& args, Residency const& schedule) {
  using Element = typename Gemm::ElementA;
  using Raster = typename Gemm::TileScheduler::RasterOrderOptions;
  constexpr int kAcross = cute::size<0>(typename Gemm::ClusterShape{}), kParts = Tiling::kParts;
  static_assert(cute::size<1>(typename Gemm::ClusterShape{}) == kParts);
  static_assert(Gemm::SharedStorageSize <= 227 * 1024);
  if (kParts > 1 && args.hidden <= 64 * Gemm::DispatchPolicy::Stages) return cudaErrorInvalidValue;  // see the node

  typename Gemm::Arguments gemm{cutlass::gemm::GemmUniversalMode::kGemm, {args.tokens, Rule::kExperts, args.hidden, 1}};
  gemm.mainloop.ptr_A = static_cast<Element const*>(args.x);
  gemm.mainloop.dA = {args.x_stride, cute::_1{}, int64_t(0)};
  gemm.mainloop.ptr_B = static_cast<Element const*>(args.weight);
  gemm.mainloop.dB = {args.weight_stride, cute::_1{}, int64_t(0)};
  gemm.epilogue.thread = args;
  gemm.hw_info = {args.queue.device, schedule.ctas, schedule.ctas / (kAcross * kParts)};
  gemm.scheduler.raster_order = kParts > 1 ? Raster::AlongM : Raster::AlongN;
  auto params = Gemm::to_underlying_arguments(gemm, nullptr);

  Geometry geometry{Gemm::get_grid_shape(params), Gemm::MaxThreadsPerBlock, Gemm::SharedStorageSize, {kAcross, kParts}};
  MOE_TRY(launch<persistent_kernel<Gemm>>(geometry, args.queue, params));
  return launch_totals<Rule>(args, round_up(ceil_div(args.tokens, Tiling::kTokens), kAcross) * kParts);
}

}  // namespace moe_gate
