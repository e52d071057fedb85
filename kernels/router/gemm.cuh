// Launching an emitted CUTLASS GEMM, with tokens on M and experts on N, and our node as its epilogue.
#pragma once

#include <cutlass/gemm/gemm_enumerated_types.h>

#include "router/evt_node.cuh"

namespace moe_gate {

template <class Gemm>
__global__ void __launch_bounds__(Gemm::MaxThreadsPerBlock, 1)
    persistent_kernel(__grid_constant__ typename Gemm::Params const params) {
#ifdef __CUDA_ARCH__  // or the host's pass would instantiate the whole kernel too
  extern __shared__ __align__(1024) char shared[];
  Gemm{}(params, shared);
#endif
}

template <class Rule, class Gemm>
typename Gemm::Arguments gemm_arguments(Arguments const& args) {
  using Element = typename Gemm::ElementA;
  typename Gemm::Arguments gemm{cutlass::gemm::GemmUniversalMode::kGemm, {args.tokens, Rule::kExperts, args.hidden, 1}};
  gemm.mainloop.ptr_A = static_cast<Element const*>(args.x);
  gemm.mainloop.dA = {args.x_stride, cute::_1{}, int64_t(0)};
  gemm.mainloop.ptr_B = static_cast<Element const*>(args.weight);
  gemm.mainloop.dB = {args.weight_stride, cute::_1{}, int64_t(0)};
  gemm.epilogue.thread = args;
  return gemm;
}

// Tiles come in whole clusters, and each leaves a record, even one that lies past the last token.
template <class Rule, class Tiling, class Gemm>
cudaError_t launch_gemm(Queue queue, Arguments const& args, typename Gemm::Params const& params) {
  constexpr int kAcross = cute::size<0>(typename Gemm::ClusterShape{}), kParts = Tiling::kParts;
  static_assert(cute::size<1>(typename Gemm::ClusterShape{}) == kParts);
  static_assert(Gemm::SharedStorageSize <= 227 * 1024);
  Geometry geometry{Gemm::get_grid_shape(params), Gemm::MaxThreadsPerBlock, Gemm::SharedStorageSize, {kAcross, kParts}};
  MOE_TRY(launch<persistent_kernel<Gemm>>(geometry, queue, params));
  return launch_totals<Rule>(queue, args, round_up(ceil_div(args.tokens, Tiling::kTokens), kAcross) * kParts);
}

}  // namespace moe_gate
