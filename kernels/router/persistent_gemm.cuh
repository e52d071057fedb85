// What the emitted GEMM needs on Hopper, and how it takes a float32 weight.
#pragma once

// Only Hopper's mainloop and kernels: the umbrella headers bring every architecture's, and lengthen each build.
#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/builders/sm90_gmma_builder.inl>
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp>
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_pingpong.hpp>

#include "router/epilogue.cuh"

namespace moe_gate {

// CUTLASS's mainloop over the terms of a float32 weight, [experts, kTerms * pitch]. Only the order of its tiles is
// ours: each tile of x comes three times running, and so from L2, to meet the same columns of each term.
template <class Mainloop>
struct TermsMainloop : Mainloop {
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

template <class Rule, class Emitted>
using GemmFor =
    std::conditional_t<Rule::kFloat32Weight,
                       cutlass::gemm::kernel::GemmUniversal<typename Emitted::ProblemShape,
                                                            TermsMainloop<typename Emitted::CollectiveMainloop>,
                                                            typename Emitted::CollectiveEpilogue>,
                       Emitted>;

}  // namespace moe_gate
