// A warp's step of 128 inputs on 4-bit weights: widening them in registers, and multiplying them on mma.
//
// A thread reads 16 bytes of an output, which is one scale's 32 inputs, and widens nibbles i and i + 4 of a word as one
// pair. So the tensor cores see the inputs of a step in another order, and the activations are prepared in that order:
// input 32t + 8j + 4h + i lies at 32j + 8i + 2t + h.
#pragma once

#include "common/mma.cuh"
#include "experts/decode_stream.cuh"
#include "experts/quantized/operands.cuh"

namespace moe_gate::experts::four_bit {

using namespace quantized;

// A thread's share of a step: in each block, 32 inputs of two outputs that lie 8 apart.
template <class Codes, int Blocks>
struct Step {
  Vector<4, uint32_t> words[Blocks][2];
  Codes scaled[Blocks][2];

  MOE_DEVICE bool has_unusual_scale() const {
    bool any = false;
    MOE_UNROLL
    for (int i = 0; i < 2 * Blocks; ++i) any |= scaled[i / 2][i % 2].is_unusual();
    return any;
  }

  // Register r of a batch is of the output `r % 2`, and is the batch's pair `r / 2` of it.
  template <bool kAnyScale, int Pairs>
  MOE_DEVICE void widen(int batch, uint32_t (&weights)[Blocks][Pairs]) const {
    MOE_UNROLL
    for (int i = 0; i < Blocks * Pairs; ++i) {
      int block = i / Pairs, r = i % Pairs, n = (batch * Pairs + r) / 2;
      weights[block][r] = scaled[block][r % 2].template pair<kAnyScale>(words[block][r % 2].at[n / 4], n % 4);
    }
  }

  // Adds the step to `sums`. `rows(quarter, eight)` loads 32 inputs of 8 rows of activations.
  template <bool kAnyScale, int Values, class Rows>
  MOE_DEVICE void multiply(float (&sums)[Values], Rows rows) const {
    static_assert(Blocks == 1);
    MOE_UNROLL
    for (int quarter = 0; quarter < 4; ++quarter) {
      uint32_t weights[1][8];
      uint4 pairs[Values / 4];
      MOE_UNROLL
      for (int eight = 0; eight < Values / 4; ++eight) pairs[eight] = rows(quarter, eight);
      widen<kAnyScale>(quarter, weights);
      MOE_UNROLL
      for (int i = 0; i < 2 * Values / 4; ++i) {
        int eight = i % (Values / 4), slice = i / (Values / 4);
        uint32_t const* a = weights[0] + 4 * slice;
        uint4 b = pairs[eight];
        float* own = sums + 4 * eight;
        float4 sum{own[0], own[1], own[2], own[3]};
        mma<Codes::kDtype>(sum, {a[0], a[1], a[2], a[3]}, slice ? uint2{b.z, b.w} : uint2{b.x, b.y});
        own[0] = sum.x, own[1] = sum.y, own[2] = sum.z, own[3] = sum.w;
      }
    }
  }
};

// A warp's product in the decode kernels. All the scales of its rows are copied first.
template <class Codes>
class Decoder {
 public:
  static constexpr int kBits = 4;
  static constexpr bool kIsWgmma = false;
  static MOE_HOST_DEVICE int scale_bytes(int inputs) { return 16 * (inputs / 32) * sizeof(Scale); }

  static MOE_DEVICE void copy_scales(decode::Projection const& projection, decode::Rows rows, char* scales) {
    int lane = threadIdx.x % 32, row_bytes = scale_bytes(projection.inputs) / 16, run = lane / 16;
    int64_t first = int64_t(rows.expert) * projection.outputs + rows.output(8 * run);
    auto* source = reinterpret_cast<uint2 const*>(static_cast<char const*>(projection.scales) + first * row_bytes);
    for (int i = lane % 16; rows.exist && i < row_bytes; i += 16)
      copy_word(reinterpret_cast<uint2*>(scales) + run * row_bytes + i, source + i);
  }

  MOE_DEVICE Decoder(char const* scales, int inputs)
      : groups_(inputs / 32), scales_(reinterpret_cast<Scale const*>(scales) + threadIdx.x % 32 / 4 * groups_) {}

  // Past the last input the activations are zeros, and the last scale serves again.
  template <class Refill>
  MOE_DEVICE void multiply(decode::Stage stage, decode::Columns columns, int first_input, int inputs, Refill refill) {
    int quad = threadIdx.x % 32 / 4, lane = threadIdx.x % 4;
    Step<Codes, 1> steps[4];
    bool is_unusual = false;
    MOE_UNROLL
    for (int i = 0; i < 4; ++i) {
      Scale const* scale = scales_ + least(first_input / 32 + 4 * i + lane, groups_ - 1);
      MOE_UNROLL
      for (int half = 0; half < 2; ++half) {
        steps[i].scaled[0][half] = Codes(scale[8 * half * groups_]);
        steps[i].words[0][half] = stage.pack(quad + 8 * half, 4 * i + lane);
      }
      is_unusual |= steps[i].has_unusual_scale();
    }
    with_constant(__any_sync(kWholeWarp, is_unusual), [&](auto any_scale) {
      MOE_UNROLL
      for (int i = 0; i < 4; ++i) {
        int first = first_input + i * kDepth;
        if (i == 2 && first >= inputs) break;
        steps[i].template multiply<any_scale>(
            sums_, [&](int quarter, int) { return columns.operands(first / 8 + 4 * quarter); });
        if (i == 0) refill();
      }
    });
  }

  MOE_DEVICE float2 sums(decode::Columns) const { return {sums_[0], sums_[2]}; }

 private:
  using Scale = typename Codes::Scale;

  int groups_;
  Scale const* scales_;
  float sums_[4] = {};
};

}  // namespace moe_gate::experts::four_bit
