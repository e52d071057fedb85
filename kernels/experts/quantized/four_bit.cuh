// 4-bit weights, MXFP4 and int4, with a scale for each 32 inputs. They are widened to 16 bits in registers, from where
// the tensor cores take them, so every product is that of the dequantised weight.
#pragma once

#include "experts/quantized/four_bit_step.cuh"
#include "experts/quantized/gemm.cuh"

namespace moe_gate::experts {

template <class Codes>
struct FourBit;

namespace four_bit {

constexpr int kMostMmaRows = 16;
constexpr int kLineBytes = kDepth / 2, kBlockBytes = kBlock * kLineBytes;

// An output's scales start wherever the last one's end, which TMA cannot follow. So they come in chunks of a few steps,
// each inside an aligned window that is 16 bytes longer. A stage of scales has such a window for each of the tile's
// outputs. The chunks are long where there is room, since a line that waits in L2 for its next chunk may be read twice.
template <class Codes>
struct ScaleLayout {
  static constexpr int kBytes = sizeof(typename Codes::Scale), kStepBytes = 4 * kBytes;
  int row_bytes, chunk_bytes;

  MOE_HOST_DEVICE explicit ScaleLayout(Params const& params)
      : row_bytes(params.args.inputs / 32 * kBytes), chunk_bytes(params.chunk_steps * kStepBytes) {}

  MOE_HOST_DEVICE int window_bytes() const { return chunk_bytes + 16; }
  // Where the chunks of a tile's `output`-th start in their windows. Any 16 outputs have a multiple of 16 bytes.
  MOE_DEVICE int lead(int output) const { return output * row_bytes & 15; }
};

// Part of the two warps that gather. Two or four threads copy a window, and what lies past the output's last
// scale becomes zero.
template <class Codes>
class ScaleLoader {
 public:
  MOE_DEVICE ScaleLoader(Params const& params, Storage& storage) : params_(params), storage_(storage) {}

  MOE_DEVICE void begin(Work const& work, int const*) {
    int first = BlockPlaces(params_).first_output(work.output_tile, 0), outputs = params_.args.outputs;
    source_ = static_cast<char const*>(params_.args.scales) +
              (int64_t(work.expert) * outputs + first) * ScaleLayout<Codes>(params_).row_bytes;
    outputs_left_ = outputs - first, next_ = 0;
  }

  MOE_DEVICE void load(int step, int) {
    if (step < next_) return;
    ScaleLayout<Codes> layout(params_);
    int thread = threadIdx.x % kGatherThreads, shift = 32 - __clz(layout.chunk_bytes / 16);
    int byte = 16 * (thread & (1 << shift) - 1);
    uint32_t target = shared_address(storage_.scales(params_, at_.stage())) + byte;
    storage_.scales_read[at_.stage()].wait(at_.parity() ^ 1);
    at_.advance(params_.scale_stages);
    MOE_NO_UNROLL
    for (int row = thread >> shift; row < kBlock; row += kGatherThreads >> shift) {
      int lead = layout.lead(row), start = step * layout.kStepBytes + byte - lead;
      int bytes = least(most(layout.row_bytes - start, 0), 16);
      MOE_UNROLL
      for (int block = 0; block < kBlocks<Form::kWide>; ++block) {
        int output = BlockPlaces(params_).first_output(0, block) + row;
        if (output < outputs_left_ && byte - lead < layout.chunk_bytes) {
          copy_bytes(target + (block * kBlock + row) * layout.window_bytes(),
                     source_ + unsigned(output * layout.row_bytes + start), bytes);
        }
      }
    }
    next_ += params_.chunk_steps;
  }

 private:
  Params const& params_;
  Storage& storage_;
  char const* source_;  // of the tile's first output
  int outputs_left_;
  int next_;  // the first step of the next chunk
  RuntimeCursor at_;
};

// A warpgroup's way through the stages and the chunks of scales.
template <class Codes, Form kForm>
class StageReader {
 public:
  static constexpr bool kInterleavesBlocks = false;

  // `output` is the first of this thread's in the tile.
  MOE_DEVICE StageReader(Params const& params, Storage& storage, int warpgroup, int output)
      : params_(params), storage_(storage), stages_(params, storage), warpgroup_(warpgroup) {
    MOE_UNROLL
    for (int half = 0; half < 2; ++half, output += 8) {
      scale_places_[half] =
          output * Layout(params).window_bytes() + Layout(params).lead(output) + threadIdx.x % 4 * Layout::kBytes;
    }
  }

  // Passes the tile's stages on if this warpgroup has no part in it.
  MOE_DEVICE bool skips(Work const& work) {
    if (!BlockPlaces(params_).is_idle(__shfl_sync(kWholeWarp, work.output_tile, 0), kOwn * warpgroup_)) return false;
    MOE_NO_UNROLL
    for (int step = 0; step * kDepth < params_.args.inputs; step += kSteps) {
      stages_.wait();
      finish_scales(step);
      stages_.template release_by_all<false>(stages_.advance());
    }
    return true;
  }

 protected:
  using Layout = ScaleLayout<Codes>;
  static constexpr int kSteps = kStageSteps<kForm>, kOwn = kOwnBlocks<kForm>;

  MOE_DEVICE int tile_bytes() const { return params_.tiling.rows * kTileRowBytes; }

  // The stage's `step`-th step, once the stage is full. `codes(block, half)` is where the thread's 16 bytes are.
  template <class Place>
  MOE_DEVICE Step<Codes, kOwn> read(int step, Place codes) const {
    char const* windows = storage_.scales(params_, scales_at_.stage()) + (chunk_step_ + step) * Layout::kStepBytes;
    Step<Codes, kOwn> result;
    MOE_UNROLL
    for (int i = 0; i < 2 * kOwn; ++i) {
      int block = i / 2, half = i % 2;
      auto* scale = reinterpret_cast<typename Codes::Scale const*>(windows + scale_places_[half] +
                                                                   block * kBlock * Layout(params_).window_bytes());
      result.scaled[block][half] = Codes(*scale);
      result.words[block][half] = *reinterpret_cast<Vector<4, uint32_t> const*>(stages_.data() + codes(block, half));
    }
    return result;
  }

  MOE_DEVICE char* activations() const { return stages_.data() + kSteps * kBlocks<kForm> * kBlockBytes; }

  // Gives a chunk of scales back after its last stage, which starts at `step`.
  MOE_DEVICE void finish_scales(int step) {
    if ((chunk_step_ += kSteps) < params_.chunk_steps && (step + kSteps) * kDepth < params_.args.inputs) return;
    chunk_step_ = 0;
    storage_.scales_read[scales_at_.stage()].arrive();
    scales_at_.advance(params_.scale_stages);
  }

  Params const& params_;
  Storage& storage_;
  Stages stages_;
  int warpgroup_;
  uint32_t scale_places_[2];
  RuntimeCursor scales_at_;
  int chunk_step_ = 0;
};

// A warp has 16 outputs. A wgmma takes 32 cycles or more however few its columns, so the smallest tiles run on mma.
// Both give the same bits.
template <class Codes>
class ShortMainloop : public StageReader<Codes, Form::kShort> {
 public:
  static constexpr int kLeastRows = 8;

  MOE_DEVICE ShortMainloop(Params const& params, Storage& storage, int warpgroup)
      : Base(params, storage, warpgroup, warpgroup * kBlock + output()),
        code_place_((warpgroup * kBlock + output()) * kTileRowBytes + (threadIdx.x % 4 ^ output() % 8) * 16) {}

  template <int Values>
  MOE_DEVICE void run(float (&sums)[1][Values], Work const&, int) {
    MOE_NO_UNROLL
    for (int first = 0, left = params_.args.inputs; left > 0; first += kSteps, left -= kSteps * kDepth) {
      stages_.wait();
      MOE_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        if (i > 0 && left <= kDepth) break;
        Step<Codes, 1> codes = read(i);
        bool is_unusual = __any_sync(kWholeWarp, codes.has_unusual_scale());
        if constexpr (2 * Values > kMostMmaRows) on_wgmma(sums[0], codes, is_unusual, i);
        else if (__builtin_expect(is_unusual, false)) on_mma<true>(sums[0], codes, i);
        else on_mma<false>(sums[0], codes, i);
      }
      this->finish_scales(first);
      stages_.template release_by_all<false>(stages_.advance());
    }
    int quad = threadIdx.x % 32 / 4;
    MOE_UNROLL
    for (float& sum : sums[0]) sum = __shfl_sync(kWholeWarp, sum, (quad % 4 * 2 + quad / 4) * 4 + threadIdx.x % 4);
  }

 private:
  using Base = StageReader<Codes, Form::kShort>;
  using Base::activations, Base::kSteps, Base::params_, Base::stages_, Base::tile_bytes;

  template <bool kAnyScale, int Values>
  MOE_DEVICE void on_mma(float (&sums)[Values], Step<Codes, 1> const& codes, int step) const {
    int line = threadIdx.x % 8, pack = threadIdx.x % 32 / 8;
    uint32_t lines = shared_address(activations()) + line * kTileRowBytes;
    codes.template multiply<kAnyScale>(sums, [&](int quarter, int eight) {
      return load_matrices(lines + (2 * step + quarter / 2) * tile_bytes() + eight * kPassBytes +
                           (quarter % 2 * 4 + pack ^ line) * 16);
    });
  }

  // Widens one batch of weights while the tensor cores multiply the batch before. All four warps must execute the same
  // wgmma, so only the widening depends on a warp's scales.
  template <int Values>
  MOE_DEVICE void on_wgmma(float (&sums)[Values], Step<Codes, 1> const& codes, bool is_unusual, int step) const {
    constexpr int kSlices = 2;  // of 16 inputs, in a batch
    uint64_t rows = tile_descriptor(activations());
    MOE_UNROLL
    for (int batch = 0; batch < kDepth / 16 / kSlices; ++batch) {
      uint32_t widened[1][4 * kSlices];
      if (batch > 1) wgmma_wait<1>();
      if (__builtin_expect(is_unusual, false)) codes.template widen<true>(batch, widened);
      else codes.template widen<false>(batch, widened);
      pin(widened[0]);
      wgmma_fence();
      MOE_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        int k = batch * kSlices + slice;
        Wgmma<Codes::kDtype, 2 * Values>::issue(widened[0] + 4 * slice,
                                                advanced(rows, (2 * step + k / 4) * tile_bytes() + k % 4 * 32), sums);
      }
      wgmma_commit();
    }
    wgmma_wait<0>();
    pin(sums);
  }

  // In its block. Neighbouring quads take outputs four apart, which the swizzle puts in other banks. The sums go to
  // their usual lanes at the end.
  static MOE_DEVICE int output() { return threadIdx.x / 32 % 4 * 16 + (threadIdx.x & 4) + threadIdx.x % 32 / 8; }

  MOE_DEVICE Step<Codes, 1> read(int step) const {
    return Base::read(step,
                      [&](int, int half) { return (code_place_ ^ step * kLineBytes) + 8 * half * kTileRowBytes; });
  }

  uint32_t code_place_;
};

// A warp has 16 outputs in each of two blocks.
template <class Codes>
class WideMainloop : public StageReader<Codes, Form::kWide> {
 public:
  static constexpr int kLeastRows = 32;

  MOE_DEVICE WideMainloop(Params const& params, Storage& storage, int warpgroup)
      : Base(params, storage, warpgroup, output(warpgroup)),
        code_place_(output(warpgroup) * kLineBytes + threadIdx.x % 4 * 16) {}

  // Widens one batch of weights while the tensor cores multiply the batch before. No wgmma is in flight where the loop
  // turns round, since ptxas would keep its weights' registers for the whole kernel.
  template <int Values>
  MOE_DEVICE void run(float (&sums)[2][Values], Work const&, int) {
    // Slices of 16 inputs in a batch. Small tiles have the registers for more, and so wait less often.
    constexpr int kSlices = Values <= 24 ? 4 : Values <= 52 ? 2 : 1, kBatches = kDepth / 16 / kSlices;
    uint32_t widened[2][2][4 * kSlices];
    Step<Codes, 2> codes = read();
    bool is_unusual = __any_sync(kWholeWarp, codes.has_unusual_scale());
    auto widen = [&](int batch) {
      if (__builtin_expect(is_unusual, false)) codes.template widen<true>(batch, widened[batch % 2]);
      else codes.template widen<false>(batch, widened[batch % 2]);
      pin(widened[batch % 2][0]), pin(widened[batch % 2][1]);
    };
    widen(0);

    MOE_NO_UNROLL
    for (int step = 0; step * kDepth < params_.args.inputs; ++step) {
      uint64_t activations = tile_descriptor(this->activations());
      MOE_UNROLL
      for (int batch = 0; batch < kBatches; ++batch) {
        wgmma_fence();
        MOE_UNROLL
        for (int i = 0; i < 2 * kSlices; ++i) {
          int block = i % 2, slice = i / 2, k = batch * kSlices + slice;
          Wgmma<Codes::kDtype, 2 * Values>::issue(widened[batch % 2][block] + 4 * slice,
                                                  advanced(activations, k / 4 * tile_bytes() + k % 4 * 32),
                                                  sums[block]);
        }
        wgmma_commit();
        if (batch > 0) wgmma_wait<1>();
        if (batch + 1 < kBatches) widen(batch + 1);
      }
      finish_scales(step);
      int finished = stages_.advance();
      if ((step + 1) * kDepth < params_.args.inputs) {
        // If the loads are behind, they get this stage back before the wait for the next.
        if (!__all_sync(kWholeWarp, stages_.is_full()))
          wgmma_wait<0>(), stages_.template release_by_all<false>(finished), finished = -1;
        codes = read();
        is_unusual = __any_sync(kWholeWarp, codes.has_unusual_scale());
        widen(0);
      }
      wgmma_wait<0>();
      if (finished >= 0) stages_.template release_by_all<false>(finished);
    }
    pin_all(sums);
  }

 private:
  using Base = StageReader<Codes, Form::kWide>;
  using Base::finish_scales, Base::params_, Base::stages_, Base::tile_bytes;

  static MOE_DEVICE int output(int warpgroup) {
    return warpgroup * 2 * kBlock + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
  }

  MOE_DEVICE Step<Codes, 2> read() const {
    stages_.wait();
    return Base::read(0, [&](int block, int half) { return code_place_ + (block * kBlock + 8 * half) * kLineBytes; });
  }

  uint32_t code_place_;
};

}  // namespace four_bit

// `Codes` is in codes.cuh.
template <class Codes>
struct FourBit : quantized::Shared<FourBit<Codes>> {
  static constexpr Dtype kDtype = Codes::kDtype;
  static constexpr bool kScalesActivations = false, kPairs = false;
  static constexpr int kBlockBytes = four_bit::kBlockBytes, kRowBytes = 2 * quantized::kDepth;
  static constexpr int kMostRows = experts::kMostRows;
  static constexpr Registers kRegisters{64, 184};

  using ScaleLoader = four_bit::ScaleLoader<Codes>;
  template <Form kForm>
  using Mainloop =
      std::conditional_t<kForm == Form::kShort, four_bit::ShortMainloop<Codes>, four_bit::WideMainloop<Codes>>;
  using Decoder = four_bit::Decoder<Codes>;

  // Even chunks, and enough of them for all the steps in flight. If a tile ends with a short chunk, the loader may have
  // to wait for a free one, which costs only time.
  static void size_scales(Params& params, int stage_steps) {
    using Layout = four_bit::ScaleLayout<Codes>;
    int row_bytes = Layout(params).row_bytes, steps = ceil_div(params.args.inputs, quantized::kDepth);
    params.chunk_steps = round_up(ceil_div(row_bytes, ceil_div(row_bytes, params.tiling.chunk)),
                                  most(16, stage_steps * Layout::kStepBytes)) /
                         Layout::kStepBytes;
    params.scale_stages = ceil_div(params.stages - 1, ceil_div(least(params.chunk_steps, steps), stage_steps)) + 1;
    params.scale_bytes = kBlocks<Form::kWide> * kBlock * Layout(params).window_bytes();
  }

  static cudaError_t launch(Queue queue, Params& params) {
    if (params.tiling.rows <= kMostShortRows) return quantized::launch_form<FourBit, Form::kShort>(queue, params);
    return quantized::launch_form<FourBit, Form::kWide>(queue, params);
  }

  struct Ready {
    uint32_t pairs[4];

    // `place(byte)` is the address of that byte of the step's line.
    template <class Place>
    MOE_DEVICE void store(int pack, Place place) const {
      MOE_UNROLL
      for (int i = 0; i < 4; ++i) *reinterpret_cast<uint32_t*>(place(pack % 4 * 64 + i * 16 + pack / 4 * 4)) = pairs[i];
    }
  };

  static MOE_DEVICE Ready prepare(uint4 pack) {
    return {{lower_halves(pack.x, pack.z), upper_halves(pack.x, pack.z), lower_halves(pack.y, pack.w),
             upper_halves(pack.y, pack.w)}};
  }

  // Eight consecutive weights of an output, from its `pack`-th on.
  static MOE_DEVICE uint4 expand(GemmArguments const& args, int expert, int output, int pack) {
    int64_t index = (int64_t(expert) * args.outputs + output) * (args.inputs / 8) + pack;
    uint32_t word = static_cast<uint32_t const*>(args.weights)[index], pairs[4];
    Codes codes(static_cast<typename Codes::Scale const*>(args.scales)[index / 4]);
    MOE_UNROLL
    for (int i = 0; i < 4; ++i) pairs[i] = codes.template pair<true>(word, i);
    return {lower_halves(pairs[0], pairs[1]), lower_halves(pairs[2], pairs[3]), upper_halves(pairs[0], pairs[1]),
            upper_halves(pairs[2], pairs[3])};
  }
};

}  // namespace moe_gate::experts
