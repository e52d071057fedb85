// The persistent CUTLASS GEMM on SM100 and SM103, where the accumulator lies in tensor memory.
#pragma once

// The umbrella headers would bring every architecture's mainloops and kernels.
#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/collective_builder_decl.hpp>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/gemm/collective/builders/sm100_umma_builder.inl>
#include <cutlass/gemm/collective/sm100_mma_warpspecialized.hpp>
#include <cutlass/gemm/gemm_enumerated_types.h>
#include <cutlass/gemm/kernel/gemm_universal_decl.h>
#include <cutlass/gemm/kernel/tile_scheduler.hpp>
#include <cutlass/gemm/kernel/sm100_gemm_tma_warpspecialized.hpp>

#include "common/scheduler.cuh"
#include "router/blackwell_epilogue.cuh"

namespace moe_gate {

template <class Gemm>
__global__ void __launch_bounds__(Gemm::MaxThreadsPerBlock, 1)
    blackwell_kernel(__grid_constant__ typename Gemm::Params const params) {
#ifdef __CUDA_ARCH__  // or the host's pass would instantiate the whole kernel too
  extern __shared__ __align__(1024) char shared[];
  Gemm{}(params, shared);
#endif
}

// The grid has a CTA for each tile, and those that run take over the tiles of those that have not yet started.
// So there is no use for a residency.
template <class Rule, class Tiling, class Gemm>
cudaError_t launch_blackwell(Queue queue, Arguments const& args, Residency const&) {
  using Element = typename Gemm::ElementA;
  typename Gemm::Arguments gemm{cutlass::gemm::GemmUniversalMode::kGemm, {args.tokens, Rule::kExperts, args.hidden, 1}};
  gemm.mainloop.ptr_A = static_cast<Element const*>(args.x);
  gemm.mainloop.dA = {args.x_stride, cute::_1{}, int64_t(0)};
  gemm.mainloop.ptr_B = static_cast<Element const*>(args.weight);
  gemm.mainloop.dB = {args.weight_stride, cute::_1{}, int64_t(0)};
  gemm.scheduler.raster_order = Gemm::TileScheduler::RasterOrderOptions::AlongM;  // grid.y ends at 65,535
  gemm.epilogue = args;
  auto params = Gemm::to_underlying_arguments(gemm, nullptr);

  static_assert(Gemm::SharedStorageSize <= 227 * 1024);
  Geometry geometry{Gemm::get_grid_shape(params), Gemm::MaxThreadsPerBlock, Gemm::SharedStorageSize, Tiling::kAcross};
  MOE_TRY(launch<blackwell_kernel<Gemm>>(geometry, queue, params));
  // Tiles come in whole clusters, and each leaves a record, even one that lies past the last token.
  return launch_totals<Rule>(queue, args, round_up(ceil_div(args.tokens, Tiling::kTokens), Tiling::kAcross));
}

}  // namespace moe_gate
