// fp8 weights: e4m3 codes with a scale for each block of 128 by 128, on the fp8 tensor cores.
// Activations are rounded to e4m3 too, with a scale for each row and 128 inputs.
#pragma once

#include "experts/quantized/gemm.cuh"

namespace moe_gate::experts {
namespace fp8 {

using namespace quantized;

constexpr int kBlockBytes = kBlock * kDepth;
constexpr int kGroups = 8;  // A stage of scales has one for each 32 of the tile's outputs, and then those of its rows.

// The scales of the weights, [experts, rows of blocks, steps].
struct ScaleTable {
  void const* data;
  int outputs, inputs, halves, are_exponents;

  template <class Arguments>
  MOE_DEVICE explicit ScaleTable(Arguments const& args)
      : data(args.scales),
        outputs(args.outputs),
        inputs(args.inputs),
        halves(args.scale_halves),
        are_exponents(args.exponent_scales) {}

  MOE_DEVICE int first_of(int expert, int output) const {
    int span = outputs >> halves, rows = ceil_div(span, kDepth);
    output = least(output, outputs - 1);
    int row = output < span ? output / kDepth : rows + (output - span) / kDepth;
    return (expert * (rows << halves) + row) * ceil_div(inputs, kDepth);
  }
  MOE_DEVICE float const* floats() const { return static_cast<float const*>(data); }
  MOE_DEVICE float at(int index) const {
    return are_exponents ? power_of_two(static_cast<uint8_t const*>(data)[index]) : floats()[index];
  }
};

// Part of the two warps that gather. A thread has two of the tile's rows, and eight threads a group of its outputs too.
template <class Format>
class ScaleLoader {
 public:
  MOE_DEVICE ScaleLoader(Params const& params, Storage& storage)
      : params_(params), storage_(storage), place_(unshared(scale_place(threadIdx.x % kGatherThreads))) {}

  MOE_DEVICE void begin(Work const& work, int const* slots) {
    MOE_UNROLL
    for (int i = 0; i < 2; ++i) {
      int row = threadIdx.x % kGatherThreads + i * kGatherThreads;
      rows_[i] = row < work.rows ? slots[row] / params_.top_k : -1;
    }
    int group = place_ % kGroups;
    int output = BlockPlaces(params_).first_output(work.output_tile, group / 2) + group % 2 * kOutputGroup;
    first_ = ScaleTable(params_.args).first_of(work.expert, output);
  }

  MOE_DEVICE void load(int step, int stage) const {
    auto* target = reinterpret_cast<float*>(storage_.scales(params_, stage)) + place_;
    float const* of_rows =
        PreparedRows<Format>(params_.args.activations, params_.activation_rows, params_.args.inputs).scales(step);
    MOE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (rows_[i] >= 0) copy_word(target + kGroups + i * kGatherThreads, of_rows + unshared(rows_[i]));
    }
    if (place_ >= kGroups) return;
    ScaleTable table(params_.args);
    if (table.are_exponents) *target = table.at(first_ + step), __threadfence_block();
    else copy_word(target, table.floats() + unsigned(first_ + step));
  }

 private:
  Params const& params_;
  Storage& storage_;
  unsigned place_;
  int rows_[2], first_;
};

// What both mainloops share.
class StagePasser {
 public:
  MOE_DEVICE StagePasser(Params const& params, Storage& storage, int warpgroup)
      : params_(params), storage_(storage), stages_(params, storage), warpgroup_(warpgroup) {}

  // Passes the tile's stages on if this warpgroup has no part in it.
  MOE_DEVICE bool skips(Work const& work) {
    if (!BlockPlaces(params_).is_idle(__shfl_sync(kWholeWarp, work.output_tile, 0), 2 * warpgroup_)) return false;
    MOE_NO_UNROLL
    for (int left = params_.args.inputs; left > 0; left -= kDepth)
      stages_.wait(), stages_.release_by_all(stages_.advance());
    return true;
  }

 protected:
  // What a step needs before its first wgmma. The step before works it out while its own last wgmma runs, which keeps
  // the tensor cores from waiting for it.
  struct Next {
    uint32_t address;  // of the stage, as the lower half of a descriptor
    bool is_full;

    MOE_DEVICE uint64_t stage() const { return tile_descriptor(nullptr) & 0xffffffff00000000 | address; }
  };

  MOE_DEVICE Next first() const { return {uint32_t(tile_descriptor(stages_.data())), false}; }

  // Returns the stage that it leaves.
  MOE_DEVICE int advance(Next& next) {
    int left = stages_.advance();
    next = {next.address + (stages_.index() - left) * (params_.stage_bytes >> 4), stages_.is_full()};
    return left;
  }

  Params const& params_;
  Storage& storage_;
  Stages stages_;
  int warpgroup_;
};

// wgmma sums e4m3 products in about 14 bits. So each step of a block gets a fresh accumulator, which is then scaled and
// added to the float32 sums. That leaves the tensor cores to the other warpgroup for some 300 cycles, which one block
// would not fill. So both blocks start together where there are registers for two accumulators.
class Mainloop : public StagePasser {
 public:
  // A warpgroup's two blocks take eights of its outputs in turn. So each warp has one group of 32, and one scale.
  static constexpr bool kInterleavesBlocks = true;
  static constexpr int kLeastRows = 8;
  using StagePasser::StagePasser;

  template <int Values>
  MOE_DEVICE void run(float (&sums)[2][Values], Work const&, int) {
    constexpr int kPartials = 2 * Values <= 72 ? 2 : 1;
    constexpr uint64_t kEveryOtherEight = uint64_t(kPassBytes / 16) << 32;  // added to the descriptor's stride
    int own_group = threadIdx.x / 32 % 4 + 4 * warpgroup_;
    float partials[kPartials][Values], scales[Values / 2];
    Next next = first();
    MOE_NO_UNROLL
    for (int left = params_.args.inputs; left > 0; left -= kDepth) {
      uint64_t stage = next.stage();
      uint64_t weights = advanced(stage, warpgroup_ * 2 * kBlockBytes) + kEveryOtherEight;
      auto start = [&](int block) {
        pin(partials[block % kPartials]);
        wgmma_fence();
        MOE_UNROLL
        for (int k = 0; k < kDepth / 32; ++k) {
          WgmmaFp8<2 * Values>::issue(advanced(weights, block * kPassBytes + 32 * k),
                                      advanced(stage, 4 * kBlockBytes + 32 * k), partials[block % kPartials], k > 0);
        }
        wgmma_commit();
      };
      auto add = [&](int block) {
        auto& partial = partials[block % kPartials];
        pin(partial);
        MOE_UNROLL
        for (int i = 0; i < Values; ++i) sums[block][i] = fmaf(scales[i / 4 * 2 + i % 2], partial[i], sums[block][i]);
        pin(sums[block]);
      };
      if (!next.is_full) stages_.wait();
      start(0);
      if (kPartials == 2) start(1);
      load_scales(scales, own_group);
      wgmma_wait<kPartials - 1>();
      add(0);
      if (kPartials == 1) start(1);
      int finished = advance(next);
      wgmma_wait<0>();
      stages_.release_by_all(finished);
      add(1);
    }
  }

 private:
  // The weights' scale times that of each of this thread's columns.
  template <int Columns>
  MOE_DEVICE void load_scales(float (&scales)[Columns], int group) const {
    auto* of_weights = reinterpret_cast<float const*>(storage_.scales(params_, stages_.index()));
    auto* of_rows = reinterpret_cast<Vector<4> const*>(of_weights + kGroups) + threadIdx.x % 4;
    MOE_UNROLL
    for (int i = 0; i < Columns; i += 4) {
      Vector<4> four = of_rows[i];
      MOE_UNROLL
      for (int j = 0; j < 4 && i + j < Columns; ++j) scales[i + j] = of_weights[group] * four.at[j];
    }
    pin(scales);
  }
};

// For experts with many rows, where the mainloop above is bound by shared memory: each thread reads a scale for every
// column of its sums. Here the rows lie on wgmma's M, so a thread needs two rows' scales for a block, and wgmma reads
// less for each product. In return rows come in blocks of 64. The bits are the same.
class LongMainloop : public StagePasser {
 public:
  static constexpr bool kInterleavesBlocks = false;
  using StagePasser::StagePasser;

  template <int Blocks>
  MOE_DEVICE void run(float (&sums)[Blocks][kPartOutputs / 2], Work const&, int) {
    int own_row = unshared(kGroups + scale_place(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4));
    float partial[kPartOutputs / 2];
    Next next = first();
    MOE_NO_UNROLL
    for (int left = params_.args.inputs; left > 0; left -= kDepth) {
      uint64_t stage = next.stage();
      auto* scales = reinterpret_cast<float const*>(storage_.scales(params_, stages_.index()));
      if (!next.is_full) stages_.wait();
      MOE_UNROLL
      for (int block = 0; block < Blocks; ++block) {
        bool is_last = block == Blocks - 1;
        pin(partial);
        wgmma_fence();
        MOE_UNROLL
        for (int k = 0; k < kDepth / 32; ++k) {
          WgmmaFp8<kPartOutputs>::issue(advanced(stage, (4 + block) * kBlockBytes + 32 * k),
                                        advanced(stage, warpgroup_ * 2 * kBlockBytes + 32 * k), partial, k > 0);
        }
        wgmma_commit();
        Vector<4> of_weights = reinterpret_cast<Vector<4> const*>(scales)[warpgroup_];
        float of_rows[] = {scales[own_row + block * kBlock], scales[own_row + block * kBlock + scale_place(8)]};
        float factors[8];
        MOE_UNROLL
        for (int i = 0; i < 8; ++i) factors[i] = of_weights.at[i / 2] * of_rows[i % 2];
        pin(factors);
        int finished = is_last ? advance(next) : 0;
        wgmma_wait<0>();
        if (is_last) stages_.release_by_all<false>(finished);
        pin(partial);
        MOE_UNROLL
        for (int i = 0; i < kPartOutputs / 2; ++i)
          sums[block][i] = fmaf(factors[i / (kOutputGroup / 2) * 2 + i / 2 % 2], partial[i], sums[block][i]);
        pin(sums[block]);
      }
    }
  }
};

// A warp's product in the decode kernel. It has to be a wgmma, whose sums have other bits than those of mma. The
// weights come from registers, so each warp of the warpgroup can have an expert of its own.
class Decoder {
 public:
  static constexpr int kBits = 8;
  static constexpr bool kIsWgmma = true;
  static MOE_HOST_DEVICE int scale_bytes(int inputs) { return 8 * ceil_div(inputs, kDepth); }

  static MOE_DEVICE void copy_scales(decode::Projection const& projection, decode::Rows rows, char* scales) {
    auto* target = reinterpret_cast<float*>(scales);
    ScaleTable table(projection);
    int lane = threadIdx.x % 32, first = table.first_of(rows.expert, rows.output(lane % 2 * 8));
    for (int i = lane; rows.exist && i < scale_bytes(projection.inputs) / 4; i += 32) {
      if (table.are_exponents) target[i] = table.at(first + i / 2);
      else copy_word(target + i, table.floats() + first + i / 2);
    }
  }

  MOE_DEVICE Decoder(char const* scales, int /*inputs*/) : scales_(reinterpret_cast<float2 const*>(scales)) {}

  // A stage is two steps. A step past the last multiplies zeros, with the last one's scale.
  template <class Refill>
  MOE_DEVICE void multiply(decode::Stage stage, decode::Columns columns, int first_input, int inputs, Refill refill) {
    uint32_t weights[8][4];
    float partials[2][4];
    MOE_UNROLL
    for (int k = 0; k < 8; ++k) {
      uint4 words = stage.operand(k);
      weights[k][0] = words.x, weights[k][1] = words.y, weights[k][2] = words.z, weights[k][3] = words.w;
    }
    pin(partials[0]), pin(partials[1]);
    wgmma_fence();
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) {
      int k = i % 2 * 4 + i / 2;
      WgmmaFp8<8>::issue(weights[k], columns.descriptor(first_input / 16 + 2 * k), partials[i % 2], i > 1);
    }
    wgmma_commit();
    float2 scales[2];
    MOE_UNROLL
    for (int i = 0; i < 2; ++i) {
      int step = least(first_input + i * kDepth, inputs - 1) / kDepth;
      scales[i] = {scales_[step].x * columns.scale(step), scales_[step].y * columns.scale(step)};
    }
    refill();
    wgmma_wait<0>();
    pin(partials[0]), pin(partials[1]);
    MOE_UNROLL
    for (int i = 0; i < 2; ++i) {
      sums_.x = fmaf(scales[i].x, columns.own % 2 ? partials[i][1] : partials[i][0], sums_.x);
      sums_.y = fmaf(scales[i].y, columns.own % 2 ? partials[i][3] : partials[i][2], sums_.y);
    }
  }

  MOE_DEVICE float2 sums(decode::Columns const& columns) const {
    int holder = columns.own % 4 / 2;
    return {__shfl_sync(kWholeWarp, sums_.x, holder, 4), __shfl_sync(kWholeWarp, sums_.y, holder, 4)};
  }

 private:
  float2 const* scales_;  // of each step, the two runs'
  float2 sums_{};
};

}  // namespace fp8

template <Dtype kOperands>
struct Fp8 : quantized::Shared<Fp8<kOperands>> {
  static constexpr Dtype kDtype = kOperands;
  static constexpr bool kScalesActivations = true, kPairs = true;
  static constexpr int kBlockBytes = fp8::kBlockBytes, kRowBytes = quantized::kDepth;
  static constexpr int kMostRows = 96;  // A row takes a sum for each block, a partial sum and a scale.
  static constexpr Registers kRegisters{64, 184};

  using ScaleLoader = fp8::ScaleLoader<Fp8>;
  template <Form>
  using Mainloop = fp8::Mainloop;
  using Decoder = fp8::Decoder;

  struct Long;

  // Each stage has scales of its own.
  static void size_scales(Params& params, int) {
    params.scale_stages = params.stages, params.scale_bytes = 4 * (fp8::kGroups + round_up(params.tiling.rows, 16));
  }

  static cudaError_t launch(Queue queue, Params& params) {
    if (params.tiling.rows == Long::kMostRows) return quantized::launch_form<Long, Form::kWide>(queue, params);
    return quantized::launch_form<Fp8, Form::kWide>(queue, params);
  }

  struct Ready {
    uint2 codes;
    float scale;

    // `place(byte)` is the address of that byte of the step's line.
    template <class Place>
    MOE_DEVICE void store(int pack, Place place) const {
      *reinterpret_cast<uint2*>(place(8 * pack)) = codes;
    }
  };

  // By whole warps, of which each half has a step. `round_activations` in moe_gate/formats.py is the reference.
  static MOE_DEVICE Ready prepare(uint4 pack) {
    constexpr float kLargestCode = 448.f, kLeastPeak = 0x1p-117f;  // Their quotient is finite.
    constexpr unsigned kMagnitudes = 0x7fff7fff;
    // Compared as integers, so that a NaN is the largest.
    unsigned pair = __vmaxu2(__vmaxu2(pack.x & kMagnitudes, pack.y & kMagnitudes),
                             __vmaxu2(pack.z & kMagnitudes, pack.w & kMagnitudes));
    unsigned bits = max(pair >> 16, pair & 0xffff);
    MOE_UNROLL
    for (int step = 1; step < quantized::kStepPacks; step *= 2)
      bits = max(bits, __shfl_xor_sync(kWholeWarp, bits, step));
    float peak = max_nan(Codec<kDtype>::decode(bits), kLeastPeak), factor = divide(kLargestCode, peak);

    Pack<Codec<kDtype>, true> values{pack};
    auto two = [&](int i) {
      uint16_t codes;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(codes)
          : "f"(values[i + 1] * factor), "f"(values[i] * factor));
      return unsigned(codes);
    };
    return {{two(0) | two(2) << 16, two(4) | two(6) << 16}, peak * (1.f / kLargestCode)};
  }

  // Eight consecutive weights of an output, from its `pack`-th on.
  static MOE_DEVICE uint4 expand(GemmArguments const& args, int expert, int output, int pack) {
    fp8::ScaleTable table(args);
    float scale = table.at(table.first_of(expert, output) + pack / quantized::kStepPacks);
    int64_t row = int64_t(expert) * args.outputs + output;
    uint2 codes = static_cast<uint2 const*>(args.weights)[row * (args.inputs / 8) + pack];
    auto two = [&](unsigned codes) {
      unsigned halves;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t(codes)));
      using Half = Codec<Dtype::kFloat16>;
      return encode_pair<kDtype>(Half::decode(halves) * scale, Half::decode(halves >> 16) * scale);
    };
    return {two(codes.x), two(codes.x >> 16), two(codes.y), two(codes.y >> 16)};
  }

 private:
  // Rounds as `/` does for a 16-bit divisor, without its call for special cases, which would serialise the wgmmas.
  static MOE_DEVICE float divide(float a, float b) {
    a *= b > 1.f ? 0.25f : 1.f, b *= b > 1.f ? 0.25f : 1.f;  // The reciprocal of the largest would be subnormal.
    float r = reciprocal(b), q = __fmul_rn(a, r);
    return fmaf(fmaf(-b, q, a), r, q);
  }
};

// The same weights, for tiles of more rows. It has a kernel of its own, since it shares out the registers differently.
template <Dtype kOperands>
struct Fp8<kOperands>::Long : Fp8 {
  static constexpr bool kHasRowsOnM = true, kPairs = false;
  static constexpr int kMostRows = experts::kMostRows;
  static constexpr Registers kRegisters{40, 208};

  template <Form kForm>
  using WeightLoader = quantized::WeightLoader<Long, kForm>;
  template <Form kForm>
  using ActivationLoader = quantized::ActivationLoader<Long, kForm>;
  template <Form>
  using Mainloop = fp8::LongMainloop;
};

}  // namespace moe_gate::experts
