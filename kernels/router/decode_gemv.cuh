// The decode kernel's GEMM for a single token: four experts to a CTA, read straight into registers.
//
// A thread takes the same 16 bytes of the token and of each expert, and asks for all its pieces at once. Every four
// lanes then hold a row of mma's first operand and the matching column of its second, so only the product's diagonal
// is used.
#pragma once

#include "common/row.cuh"
#include "router/decode_mainloop.cuh"

namespace moe_gate {

// A thread's pieces of a row lie kGemvStride elements apart, and must cover the CTA's slice of the hidden dimension.
constexpr int kGemvExperts = 4, kGemvPieces = 4, kGemvStride = 8 * 32 * kDecodeWarps;

// Into L2. The address and the size are multiples of 16.
MOE_DEVICE void prefetch_bytes(void const* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

MOE_DEVICE uint4 load_or_zeros(bool exists, uint16_t const* address) {
  uint4 words{};
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %4, 0; @p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%5]; }"
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "r"(int(exists)), "l"(address)
               : "memory");
  return words;
}

template <Dtype kOperands, int AllExperts>
MOE_DEVICE void multiply_one_token(DecodeParams const& params, char* shared) {
  Arguments const& args = params.args;
  DecodeWork<AllExperts, 1, kGemvExperts> work(params);
  int column = work.begin + 8 * threadIdx.x, left = work.length - 8 * threadIdx.x;
  auto* weight = static_cast<uint16_t const*>(args.weight) + work.first_expert * args.weight_stride + column;
  auto* x = static_cast<uint16_t const*>(args.x) + work.first_token * args.x_stride + column;
  int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), prefetched = least(work.length, params.prefetched);
  if (warp < least(kGemvExperts, AllExperts - work.first_expert) && prefetched > 0 && elect_one())
    prefetch_bytes(weight - 8 * threadIdx.x + warp * args.weight_stride, 2 * prefetched);
  wait_for_previous_kernel();

  uint4 experts[kGemvPieces][kGemvExperts], token[kGemvPieces];
  MOE_UNROLL
  for (int n = 0; n < kGemvPieces; ++n) {
    MOE_UNROLL
    for (int e = 0; e < kGemvExperts; ++e) {
      bool exists = (AllExperts == work.kPitch || work.first_expert + e < AllExperts) & (n * kGemvStride < left);
      experts[n][e] = load_or_zeros(exists, weight + e * args.weight_stride + n * kGemvStride);
    }
    token[n] = load_or_zeros(n * kGemvStride < left, x + n * kGemvStride);
  }
  float4 sums[kGemvExperts / 2] = {};  // each of two experts
  MOE_UNROLL
  for (int n = 0; n < kGemvPieces; ++n) {
    MOE_UNROLL
    for (int pair = 0; pair < kGemvExperts / 2; ++pair) {
      uint4 upper = experts[n][2 * pair], lower = experts[n][2 * pair + 1];
      mma<kOperands>(sums[pair], {upper.x, lower.x, upper.y, lower.y}, {token[n].x, token[n].y});
      mma<kOperands>(sums[pair], {upper.z, lower.z, upper.w, lower.w}, {token[n].z, token[n].w});
    }
  }

  // An expert has a term from every four threads. Eight lanes of the first warp add them up.
  auto& terms = *reinterpret_cast<float (*)[kGemvExperts][8 * kDecodeWarps]>(shared);
  if (int row = threadIdx.x % 32 / 4; threadIdx.x % 4 == row / 2) {
    MOE_UNROLL
    for (int pair = 0; pair < kGemvExperts / 2; ++pair) {
      terms[2 * pair][threadIdx.x / 4] = row % 2 ? sums[pair].y : sums[pair].x;
      terms[2 * pair + 1][threadIdx.x / 4] = row % 2 ? sums[pair].w : sums[pair].z;
    }
  }
  using Adders = RowLayout<8, 4, 8>;
  float* target = work.partial(params, 0, Adders::row_in_warp());
  compute_now(target);
  if (warp > 0) return arrive_threads<1>(32 * kDecodeWarps);
  sync_threads<1>(32 * kDecodeWarps);
  auto four = [&](int i) {
    float4 t = *reinterpret_cast<float4 const*>(terms[Adders::row_in_warp()] + Adders::column(i));
    return t.x + t.y + (t.z + t.w);
  };
  publish_if(Adders::lane() == 0, target, Adders::sum(four(0) + four(4)));
}

}  // namespace moe_gate
