// The persistent CUTLASS GEMM on SM100 and SM103, where the accumulator lies in tensor memory.
#pragma once

// The umbrella headers would bring every architecture's mainloops and kernels.
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder_decl.hpp>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>
#include <cutlass/gemm/collective/builders/sm100_umma_builder.inl>
#include <cutlass/gemm/collective/sm100_mma_warpspecialized.hpp>
#include <cutlass/gemm/kernel/gemm_universal_decl.h>
#include <cutlass/gemm/kernel/tile_scheduler.hpp>
#include <cutlass/gemm/kernel/sm100_gemm_tma_warpspecialized.hpp>

#include "common/scheduler.cuh"
#include "router/epilogue_rows.cuh"
#include "router/gemm.cuh"

namespace moe_gate {

// CUTLASS's epilogue for Blackwell always stores a matrix D. It gets one of a single row of 16 bytes, at `sink`, and TMA
// drops whatever falls outside that.
template <class Epilogue>
typename Epilogue::Params epilogue_params(Arguments const& args, void* sink) {
  using Element = typename Epilogue::ElementD;
  constexpr int kColumns = 16 / sizeof(Element);
  typename Epilogue::Arguments epilogue{args};
  epilogue.ptr_D = static_cast<Element*>(sink);
  epilogue.dD = {int64_t(kColumns), cute::_1{}, int64_t(0)};
  return Epilogue::to_underlying_arguments(cute::make_shape(1, kColumns, 1, 1), epilogue, nullptr);
}

static __device__ uint4 discarded;

// The grid has a CTA for each tile, and those that run take over the tiles of those that have not yet started.
// So there is no use for a residency.
template <class Rule, class Tiling, class Gemm>
cudaError_t launch_blackwell(Queue queue, Arguments const& args, Residency const&) {
  void* sink;
  MOE_TRY(cudaGetSymbolAddress(&sink, discarded));
  auto gemm = gemm_arguments<Rule, Gemm>(args);
  gemm.scheduler.raster_order = Gemm::TileScheduler::RasterOrderOptions::AlongM;  // grid.y ends at 65,535
  // This first D is only to be a valid one, and is replaced at once.
  gemm.epilogue.ptr_D = static_cast<typename Gemm::ElementD*>(sink);
  gemm.epilogue.dD = {int64_t(Tiling::kExperts), cute::_1{}, int64_t(0)};
  auto params = Gemm::to_underlying_arguments(gemm, nullptr);
  params.epilogue = epilogue_params<typename Gemm::CollectiveEpilogue>(args, sink);
  return launch_gemm<Rule, Tiling, Gemm>(queue, args, params);
}

}  // namespace moe_gate
