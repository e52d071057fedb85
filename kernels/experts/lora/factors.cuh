// Between the adapters' factors as the caller holds them, and as the other kernels read and write them.
//
// A packed factor is [experts, rank, width] in 16 bits, with zeros that pad the rank to a multiple of 16. The caller's
// has any dtype and any strides. In PEFT's the experts lie innermost, so both kernels transpose through shared memory.
#pragma once

#include "common/pack.cuh"
#include "experts/lora/pieces.cuh"

namespace moe_gate::experts {

struct Factor {
  void* values;  // the caller's factor, or its gradient
  void* packed;  // for a gradient, [pieces, rank, width]
  int64_t expert_stride, rank_stride, width_stride;
  int rank, width;  // the width is 0 for a factor that is left out
  Dtype dtype;
  float scale;
  int piece_rows;
};

struct FactorsArguments {
  Factor up_a, up_b, down_a, down_b;
  int const* offsets;
  int experts, rows;
};

namespace lora {

constexpr int kRankStep = 16;
constexpr int kSide = 64, kFactorThreads = 256;

// A CTA's tile of one factor: kSide lines by kSide columns. A line is one rank of one expert, and lines are numbered in
// the order of the caller's memory.
class FactorTile {
 public:
  Factor const& factor;

  // By the whole CTA. It also waits for the previous kernel.
  MOE_DEVICE explicit FactorTile(FactorsArguments const& args)
      : factor((&args.up_a)[blockIdx.z]),
        experts_(args.experts),
        ranks_(round_up(factor.rank, kRankStep)),
        first_column_(blockIdx.y * kSide) {
    if (threadIdx.x < kSide && exists()) {
      auto [expert, rank] = locate(threadIdx.x);
      bool is_real = expert < experts_ && rank < factor.rank;
      shared().starts[threadIdx.x] = is_real ? expert * factor.expert_stride + rank * factor.rank_stride : -1;
    }
    __syncthreads();
    wait_for_previous_kernel();
  }

  MOE_DEVICE bool exists() const { return first_column_ < factor.width && blockIdx.x * kSide < experts_ * ranks_; }

  static constexpr int kValues = kSide * kSide / kFactorThreads;

  // Calls body(n, value, index, is_real) for this thread's kValues values. A warp's are neighbours in the caller's
  // memory.
  template <class Body>
  MOE_DEVICE void for_each_value(Body body) const {
    bool along_lines = factor.width_stride == 1;
    MOE_UNROLL
    for (int n = 0; n < kValues; ++n) {
      int fast = threadIdx.x % kSide, slow = threadIdx.x / kSide + n * (kFactorThreads / kSide);
      int line = along_lines ? slow : fast, column = along_lines ? fast : slow;
      int64_t start = shared().starts[line];
      body(n, shared().values[line][column], start + (first_column_ + column) * factor.width_stride,
           start >= 0 && first_column_ + column < factor.width);
    }
  }

  // Calls body(values, expert, index) for this thread's packs. `index(i)` is the pack's place in the i-th matrix.
  template <class Body>
  MOE_DEVICE void for_each_pack(Body body) const {
    int column = threadIdx.x % 8 * 8, packs = factor.width / 8, pack = (first_column_ + column) / 8;
    MOE_UNROLL
    for (int n = 0; n < kValues / 8; ++n) {
      int line = threadIdx.x / 8 + n * (kFactorThreads / 8);
      int2 at = locate(line);
      auto index = [&](int matrix) { return (int64_t(matrix) * ranks_ + at.y) * packs + pack; };
      if (at.x < experts_ && at.y < ranks_ && pack < packs) body(&shared().values[line][column], at.x, index);
    }
  }

 private:
  struct Shared {
    float values[kSide][kSide + 1];
    int64_t starts[kSide];  // of the lines in the caller's memory, or -1 for padding
  };

  static MOE_DEVICE Shared& shared() {
    __shared__ Shared instance;
    return instance;
  }

  // The expert and the rank of one of the tile's lines.
  MOE_DEVICE int2 locate(int line) const {
    line += blockIdx.x * kSide;
    if (factor.expert_stride < factor.rank_stride) return {line % experts_, line / experts_};
    return {line / ranks_, line % ranks_};
  }

  int experts_, ranks_, first_column_;
};

template <Dtype kDtype>
__global__ void __launch_bounds__(kFactorThreads) pack_kernel(__grid_constant__ FactorsArguments const args) {
  FactorTile tile(args);
  Factor const& factor = tile.factor;
  if (!tile.exists()) return;
  with_codec(factor.dtype, [&](auto codec) {
    using Bits = typename decltype(codec)::Bits;
    Bits bits[FactorTile::kValues];  // so that all loads are in flight together
    tile.for_each_value([&](int n, float&, int64_t index, bool is_real) {
      bits[n] = is_real ? static_cast<Bits const*>(factor.values)[index] : Bits{};
    });
    tile.for_each_value([&](int n, float& value, int64_t, bool) { value = codec.decode(bits[n]); });
  });
  __syncthreads();
  tile.for_each_pack([&](float const* values, int expert, auto index) {
    Pack<Codec<kDtype>, true>::store(factor.packed, index(expert), [&](int i) { return factor.scale * values[i]; });
  });
}

// Sums each expert's pieces in their order. An expert without rows has none, and gets zeros.
template <Dtype kDtype>
__global__ void __launch_bounds__(kFactorThreads) unpack_kernel(__grid_constant__ FactorsArguments const args) {
  FactorTile tile(args);
  Factor const& factor = tile.factor;
  if (!tile.exists()) return;
  Pieces pieces{{args.offsets, args.experts, args.rows}, factor.piece_rows};
  tile.for_each_pack([&](float* values, int expert, auto index) {
    float sums[8] = {};
    MOE_NO_UNROLL
    for (int piece = 0, count = pieces.count(expert); piece < count; ++piece) {
      auto part = Pack<Codec<kDtype>, true>::load(factor.packed, index(pieces.number(expert, piece)), true);
      MOE_UNROLL
      for (int i = 0; i < 8; ++i) sums[i] += part[i];
    }
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = factor.scale * sums[i];
  });
  __syncthreads();
  with_codec(factor.dtype, [&](auto codec) {
    tile.for_each_value([&](int, float value, int64_t index, bool is_real) {
      if (is_real) store(codec, factor.values, index, value);
    });
  });
}

inline Geometry factors_geometry(FactorsArguments const& args) {
  int rank = 0, width = 0;
  for (Factor const& each : {args.up_a, args.up_b, args.down_a, args.down_b})
    rank = most(rank, each.rank), width = most(width, each.width);
  return {dim3(ceil_div(args.experts * round_up(rank, kRankStep), kSide), ceil_div(width, kSide), 4), kFactorThreads};
}

}  // namespace lora

template <class Config>
cudaError_t launch_pack_factors(Queue queue, FactorsArguments const& args) {
  return launch<lora::pack_kernel<Config::Format::kDtype>>(lora::factors_geometry(args), queue, args);
}

template <class Config>
cudaError_t launch_unpack_gradients(Queue queue, FactorsArguments const& args) {
  return launch<lora::unpack_kernel<Config::Format::kDtype>>(lora::factors_geometry(args), queue, args);
}

}  // namespace moe_gate::experts
