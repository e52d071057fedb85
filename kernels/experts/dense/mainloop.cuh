// A warpgroup's product of 16-bit operands, which wgmma reads straight from the stages.
#pragma once

#include "experts/decode_stream.cuh"
#include "experts/dense/producer.cuh"
#include "experts/stages.cuh"

namespace moe_gate::experts::dense {

template <Dtype kDtype, Form kForm>
class Mainloop {
 public:
  static constexpr bool kInterleavesBlocks = false;
  static constexpr int kLeastRows = 8;

  MOE_DEVICE Mainloop(Params const& params, Storage& storage, int warpgroup)
      : args_(params.args), stages_(params, storage), warpgroup_(warpgroup) {}

  template <int Blocks, int Values>
  MOE_DEVICE void run(float (&sums)[Blocks][Values], Work const&, int rows) {
    int previous = -1;
    if constexpr (kForm == Form::kWeightGradient) {
      multiply<true, true, true>(sums, rows, previous);
    } else {
      if (args_.transposed) multiply<true, false, false>(sums, args_.inputs, previous);
      else multiply<false, false, false>(sums, args_.inputs, previous);
      multiply<true, false, true>(sums, args_.rank, previous);
    }
    wgmma_wait<0>();
    pin_all(sums);
    stages_.release(previous);
  }

 private:
  // An operand is transposed if the sum runs down the lines of its stage, and not along them. With kEndsEarly, the last
  // stage is not filled up with zeros. `previous` is the stage that the tensor cores may still be reading.
  template <bool kTransposedWeights, bool kTransposedActivations, bool kEndsEarly, int Blocks, int Values>
  MOE_DEVICE void multiply(float (&sums)[Blocks][Values], int depth, int& previous) {
    auto issue = [&](uint64_t stage, int k) {
      auto start = [&](bool transposed) { return k * (transposed ? 16 * kTileRowBytes : 32); };
      uint64_t activations = advanced(stage, kBlocks<kForm> * kBlockBytes + start(kTransposedActivations));
      MOE_UNROLL
      for (int block = 0; block < Blocks; ++block) {
        uint64_t weights = advanced(stage, (warpgroup_ * Blocks + block) * kBlockBytes + start(kTransposedWeights));
        Wgmma<kDtype, 2 * Values, kTransposedActivations, kTransposedWeights>::issue(weights, activations, sums[block]);
      }
    };
    MOE_NO_UNROLL
    for (; depth > 0; depth -= kTileDepth) {
      uint64_t stage = tile_descriptor(stages_.data()) | uint64_t(kBlockBytes / 16) << 16;
      stages_.wait();
      pin_all(sums);
      wgmma_fence();
      // There are few stages, so the last one goes back as soon as the tensor cores have something else to do.
      issue(stage, 0);
      wgmma_commit();
      wgmma_wait<1>();
      stages_.release(previous);
      MOE_UNROLL
      for (int k = 1; k < kTileDepth / 16; ++k) {
        if (!kEndsEarly || 16 * k < depth) issue(stage, k);
      }
      wgmma_commit();
      previous = stages_.advance();
    }
  }

  GemmArguments const& args_;
  Stages stages_;
  int warpgroup_;
};

// A warp's product in the decode kernel, on mma, which gives the bits of wgmma.
template <Dtype kDtype>
class Decoder {
 public:
  static constexpr int kBits = 16;
  static constexpr bool kIsWgmma = false;
  static MOE_HOST_DEVICE int scale_bytes(int /*inputs*/) { return 0; }

  static MOE_DEVICE void copy_scales(decode::Projection const&, decode::Rows, char* /*scales*/) {}

  MOE_DEVICE Decoder(char const* /*scales*/, int /*inputs*/) {}

  template <class Refill>
  MOE_DEVICE void multiply(decode::Stage stage, decode::Columns columns, int first_input, int, Refill refill) {
    uint4 weights[8];
    MOE_UNROLL
    for (int k = 0; k < 8; ++k) weights[k] = stage.operand(k);
    refill();
    MOE_UNROLL
    for (int k = 0; k < 8; k += 2) {
      uint4 pairs = columns.operands(first_input / 8 + 2 * k);
      mma<kDtype>(sums_, weights[k], {pairs.x, pairs.y});
      mma<kDtype>(sums_, weights[k + 1], {pairs.z, pairs.w});
    }
  }

  MOE_DEVICE float2 sums(decode::Columns const&) const { return {sums_.x, sums_.z}; }

 private:
  float4 sums_{};
};

}  // namespace moe_gate::experts::dense
