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

// With `a` in registers.
template <int N>
struct BFloat16RegisterWgmma;

#define MOE_WGMMA(N)                                                                                           \
  template <>                                                                                                  \
  struct BFloat16RegisterWgmma<N> : gmma::MMA_64x##N##x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K> {};   \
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

template <class Atom, size_t... I, class... Operands>
MOE_DEVICE void issue(float (&sums)[sizeof...(I)], std::index_sequence<I...>, bool add, Operands... operands) {
  Atom::fma(operands..., sums[I]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

}  // namespace detail

// Keeps the compiler from moving reads or writes of wgmma's registers across this point.
template <class T, int Values>
MOE_DEVICE void pin(T (&sums)[Values]) {
  MOE_UNROLL
  for (int i = 0; i < Values; ++i) cute::warpgroup_fence_operand(sums[i]);
}

// sums[64, 2 * Values] += a[64, 16] b[2 * Values, 16]^T, from the descriptors of two tiles in shared memory.
template <Dtype kOperands, int Values>
MOE_DEVICE void wgmma(uint64_t a, uint64_t b, float (&sums)[Values]) {
  detail::issue<detail::Wgmma<kOperands, 2 * Values>>(sums, std::make_index_sequence<Values>{}, true, a, b);
}

// The same in bfloat16, with `a` in registers as common/mma.cuh lays it out.
template <int Values>
MOE_DEVICE void wgmma(uint32_t const (&a)[4], uint64_t b, float (&sums)[Values]) {
  using Atom = detail::BFloat16RegisterWgmma<2 * Values>;
  detail::issue<Atom>(sums, std::make_index_sequence<Values>{}, true, a[0], a[1], a[2], a[3], b);
}

}  // namespace moe_gate
