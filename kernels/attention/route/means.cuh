// The mean key of each whole block, in float32, as 16-bit terms that the tensor cores can multiply.
//
// A mean becomes four terms and four zeros, so the main kernel sees a block of 8 keys and adds up their scores. The
// block that begins at key i has place i / block_size, which no two whole blocks of packed sequences share.
#pragma once

#include "attention/route/problem.cuh"
#include "common/dtype.cuh"

namespace moe_gate::attention::route {

constexpr int kMeanRows = 8, kMeanThreads = 128;

// The third and fourth terms are stored times this, since float16 has too few exponents for them.
template <Dtype kDtype>
constexpr float kSmallTermScale = kDtype == Dtype::kFloat16 ? 1 << 20 : 1;

// A CTA takes one place of one head. Each half warp sums every eighth key, and then a thread finishes each element.
template <Dtype kDtype>
__global__ void __launch_bounds__(kMeanThreads, 8) means_kernel(__grid_constant__ Arguments const args) {
  using Code = Codec<kDtype>;
  __shared__ Vector<8> parts[8][16];
  HeadTensor const &k = args.k, &means = args.means;
  int places = means.length / kMeanRows, size = args.block_size;
  int head = blockIdx.x % k.heads, place = blockIdx.x / k.heads % places, batch = blockIdx.x / k.heads / places;
  wait_for_previous_kernel();
  int last = (place + 1) * size - 1;  // the block that has this place holds this key
  Sequence sequence(args, args.cu_seqlens_k ? find_sequence(args.cu_seqlens_k, args.sequences, last) : batch);
  int first = place * size + sequence.first_key % size;
  if (first + size > sequence.first_key + sequence.keys) return;

  int part = threadIdx.x / 16, lane = threadIdx.x % 16;
  auto keys = static_cast<uint16_t const*>(k.data) + batch * k.batch_stride + head * k.head_stride + 8 * lane;
  Vector<8> sums = {};
#pragma unroll 8
  for (int key = part; key < size && 8 * lane < k.head_dim; key += 8) {
    auto bits = *reinterpret_cast<Vector<8, uint16_t> const*>(keys + (first + key) * k.position_stride);
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) sums.at[i] += Code::decode(bits.at[i]);
  }
  parts[part][lane] = sums;
  __syncthreads();
  if (threadIdx.x >= k.head_dim) return;

  float rest = 0;
  for (auto& each : parts) rest += each[threadIdx.x / 8].at[threadIdx.x % 8];
  rest /= size;
  auto terms = static_cast<uint16_t*>(const_cast<void*>(means.data)) + batch * means.batch_stride +
               head * means.head_stride + threadIdx.x;
  MOE_UNROLL
  for (int i = 0; i < kMeanRows; ++i) {
    if (i == 2) rest *= kSmallTermScale<kDtype>;
    uint16_t term = terms[(place * kMeanRows + i) * means.position_stride] = i < 4 ? Code::encode(rest) : 0;
    rest = isfinite(rest) ? rest - Code::decode(term) : 0;
  }
}

}  // namespace moe_gate::attention::route
