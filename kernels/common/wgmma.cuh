// CuTe's wgmma instructions on plain register arrays, without the cost of compiling its layout algebra.
#pragma once

#include <cute/arch/config.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <utility>

#include "common/dtype.cuh"

namespace moe_gate {
namespace detail {

namespace gmma = cute::SM90::GMMA;

template <Dtype kOperands, int N>
struct Wgmma;

#define MOE_WGMMA(N)                                                                                           \
  template <>                                                                                                  \
  struct Wgmma<Dtype::kBFloat16, N> : gmma::MMA_64x##N##x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K> {}; \
  template <>                                                                                                  \
  struct Wgmma<Dtype::kFloat16, N> : gmma::MMA_64x##N##x16_F32F16F16_SS<gmma::Major::K, gmma::Major::K> {};
MOE_WGMMA(16)
MOE_WGMMA(32)
MOE_WGMMA(48)
MOE_WGMMA(64)
MOE_WGMMA(80)
MOE_WGMMA(96)
MOE_WGMMA(112)
MOE_WGMMA(128)
MOE_WGMMA(144)
MOE_WGMMA(160)
#undef MOE_WGMMA

template <class Atom, size_t... I>
MOE_DEVICE void spread(uint64_t a, uint64_t b, float (&sums)[sizeof...(I)], std::index_sequence<I...>) {
  Atom::fma(a, b, sums[I]..., gmma::ScaleOut::One);
}

}  // namespace detail

// Keeps the compiler from moving reads or writes of an accumulator across this point.
template <int Values>
MOE_DEVICE void pin(float (&sums)[Values]) {
  MOE_UNROLL
  for (int i = 0; i < Values; ++i) cute::warpgroup_fence_operand(sums[i]);
}

// sums[64, 2 * Values] += a[64, 16] b[2 * Values, 16]^T, from the descriptors of two tiles in shared memory.
template <Dtype kOperands, int Values>
MOE_DEVICE void wgmma(uint64_t a, uint64_t b, float (&sums)[Values]) {
  detail::spread<detail::Wgmma<kOperands, 2 * Values>>(a, b, sums, std::make_index_sequence<Values>{});
}

}  // namespace moe_gate
