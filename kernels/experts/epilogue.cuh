// The warpgroup that takes a product from shared memory to its place, while the next tile is multiplied.
// A thread has one unit of eight columns, in every few rows. It reads what it can before it waits for the product.
#pragma once

#include "experts/copies.cuh"
#include "experts/storage.cuh"

namespace moe_gate::experts {

template <class Format, Form kForm>
class TileEpilogue {
 public:
  MOE_DEVICE TileEpilogue(Params const& params, Storage& storage)
      : params_(params), args_(params.args), storage_(storage) {}

  // Each kind has its own loop over the tiles, so that none holds registers for what another would keep.
  MOE_DEVICE void run() {
    if (kForm == Form::kWeightGradient || args_.epilogue == Epilogue::kStore) {
      for_each_part([&](Work const& work, int const*, int part) { store(work, part); });
      if (kForm != Form::kWeightGradient && args_.zeroes_tail) zero_tail();
    } else if (params_.is_plain_swiglu) {
      run(Settings<true>(args_));
    } else {
      run(Settings<false>(args_));
    }
  }

 private:
  static constexpr int kPacks = Staging::kPacks;
  static constexpr Dtype kDtype = Format::kDtype;
  static constexpr bool kIsQuantized = Format::kIsQuantized;
  // The packs of a part that a thread takes at a time: all its own, unless the mainloop has the registers.
  static constexpr int kHeld = kIsQuantized || kForm == Form::kNarrow ? 4 : kMostRows * kPacks / kEpilogueThreads;
  using Eight = Pack<Codec<kDtype>, true>;

  // A thread's place in a part that is `units` wide, a power of two.
  struct Place {
    int unit, row, row_step;

    MOE_DEVICE explicit Place(int units) {
      int thread = threadIdx.x % kEpilogueThreads, shift = __ffs(units) - 1;
      unit = thread & (units - 1), row = thread >> shift, row_step = kEpilogueThreads >> shift;
    }

    MOE_DEVICE int nth(int n) const { return row + n * row_step; }
  };

  // The common case is compiled again with its settings as constants, which halves its instructions.
  template <bool kPlain>
  struct Settings {
    Activation activation;
    bool weigh_inputs;
    GateAndUp bias;

    MOE_DEVICE explicit Settings(GemmArguments const& args)
        : activation(kPlain ? swiglu() : args.activation), weigh_inputs(!kPlain && args.weigh_inputs), bias{} {}

    MOE_DEVICE void load_bias(GemmArguments const& args, int64_t row, int2 packs) {
      if (kPlain || !args.bias) return;
      bias = GateAndUp::from_packs(activation, bias_pack(args, row + packs.x), bias_pack(args, row + packs.y));
    }

    // The activation's inputs.
    MOE_DEVICE void weigh_and_bias(GateAndUp const& product, float weight, float (&gate)[8], float (&up)[8]) const {
      float scale = weigh_inputs ? weight : 1.f;
      MOE_UNROLL
      for (int i = 0; i < 8; ++i) {
        gate[i] = Eight{product.gate}[i], up[i] = Eight{product.up}[i];
        if (!kPlain) gate[i] = fmaf(scale, gate[i], Eight{bias.gate}[i]), up[i] = fmaf(scale, up[i], Eight{bias.up}[i]);
      }
    }
  };

  template <bool kPlain>
  MOE_DEVICE void run(Settings<kPlain> const& settings) {
    if constexpr (kIsQuantized) {
      if (args_.prepares_result) {
        for (Tiles tiles(storage_); tiles.valid(); tiles.advance()) prepare(tiles.work, tiles.slots(), settings);
        return;
      }
    } else if constexpr (kForm == Form::kWide) {
      if (args_.epilogue == Epilogue::kGradient) {
        for (Tiles tiles(storage_); tiles.valid(); tiles.advance()) differentiate(tiles.work, tiles.slots(), settings);
        return;
      }
    }
    for_each_part([&](Work const& work, int const* slots, int part) { activate(work, slots, part, settings); });
  }

  // Parts are numbered through all of an expert's outputs.
  template <class Body>
  MOE_DEVICE void for_each_part(Body body) {
    for (Tiles tiles(storage_); tiles.valid(); tiles.advance()) {
      MOE_NO_UNROLL
      for (int i = 0; i < kParts<kForm>; ++i)
        body(tiles.work, tiles.slots(), tiles.work.output_tile * kParts<kForm> + i);
    }
  }

  MOE_DEVICE void store(Work const& work, int part) {
    int output = part * kPartOutputs, outputs = args_.outputs, input = work.first_input, inputs = args_.inputs;
    if (params_.has_lone_block<kForm>()) {
      store(work.first_row, threadIdx.x % kPacks < kBlock / 8 ? work.rows : 0, part * kBlock, outputs, work.expert);
    } else if constexpr (kForm != Form::kWeightGradient) {
      store(work.first_row, work.rows, output, outputs, work.expert);
    } else {
      if (args_.transposed) store(int64_t(work.expert) * inputs + input, inputs - input, output, outputs, 0);
      else store(int64_t(work.expert) * outputs + output, outputs - output, input, inputs, 0);
    }
  }

  // The staging goes to registers first, so that the next part can follow it at once.
  MOE_DEVICE void store(int64_t first_row, int rows, int first_column, int columns, int expert) {
    Place place(kPacks);
    int unit = first_column / 8 + place.unit, width = columns / 8;
    int all_rows = kIsQuantized ? rows : 0;
    rows = unit < width ? rows - place.row : 0;  // from this thread's first on
    Eight bias{args_.bias && rows > 0 ? bias_pack(args_, int64_t(expert) * width + unit) : uint4{}}, values[kHeld];
    Staging product = wait();
    MOE_NO_UNROLL
    for (int first = 0, is_last = false; !is_last; first += kHeld) {
      is_last = (first + kHeld) * place.row_step >= all_rows;
      MOE_UNROLL
      for (int i = 0; i < kHeld; ++i)
        values[i].word = (first + i) * place.row_step < rows ? product.at(place.nth(first + i), place.unit) : uint4{};
      if (is_last) release();
      uint4* column = static_cast<uint4*>(args_.result) + (first_row + place.row) * width + unit;
      with_constant(kForm != Form::kWeightGradient && args_.bias, [&](auto biased) {
        MOE_UNROLL
        for (int i = 0, row = first * place.row_step; i < kHeld; ++i, row += place.row_step) {
          if (biased && row >= rows) break;  // which keeps the rows' sums from all being in registers at once
          if (row < rows)
            column[row * width] = biased ? encode([&](int j) { return values[i][j] + bias[j]; }) : values[i].word;
        }
      });
    }
  }

  MOE_DEVICE void zero_tail() const {
    Segments experts{args_.offsets, args_.experts, args_.rows};
    int64_t width = args_.outputs / 8, own = blockIdx.x * kEpilogueThreads + threadIdx.x % kEpilogueThreads;
    for (int64_t i = experts.begin(args_.experts) * width + own; i < args_.rows * width;
         i += gridDim.x * kEpilogueThreads)
      static_cast<uint4*>(args_.result)[i] = uint4{};
  }

  // The activation of one unit of a row, from the two packs of its pre-activation, which is saved if that is wanted.
  template <bool kPlain>
  MOE_DEVICE uint4 activate_unit(Settings<kPlain> const& settings, int64_t row, int const* slot, int2 packs,
                                 uint4 first, uint4 second) const {
    if (args_.pre_activation) {
      uint4* saved = static_cast<uint4*>(args_.pre_activation) + row * (args_.outputs / 8);
      saved[packs.x] = first;
      if (settings.activation.gated) saved[packs.y] = second;
    }
    float weight = settings.weigh_inputs ? weight_of(*slot) : 1.f;
    float gate[8], up[8];
    settings.weigh_and_bias(GateAndUp::from_packs(settings.activation, first, second), weight, gate, up);
    activate_in_place(settings.activation, gate, up);
    return encode([&](int i) { return gate[i]; });
  }

  template <bool kPlain>
  MOE_DEVICE void activate(Work const& work, int const* slots, int part, Settings<kPlain> settings) {
    Activation const& activation = settings.activation;
    int width = args_.outputs / 8, units = width >> activation.gated;
    int part_units = kPacks >> activation.gated;
    Place place(part_units);
    int unit = part * part_units + place.unit;
    int2 staged = GateAndUp::packs(activation, place.unit, part_units),
         packs = GateAndUp::packs(activation, unit, units);
    if (unit < units) settings.load_bias(args_, int64_t(work.expert) * width, packs);
    auto finish = [&](int row, uint4 first, uint4 second) {
      int64_t at = work.first_row + row;
      static_cast<uint4*>(args_.result)[at * units + unit] =
          activate_unit(settings, at, slots + row, packs, first, second);
    };

    int rows = unit < units ? work.rows : 0;
    Staging product = wait();
    if constexpr (kPlain && kForm == Form::kWide && !kIsQuantized) {  // through registers, as in `store`
      uint4 held[kHeld] = {};
      MOE_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        if (place.nth(i / 2) < rows) held[i] = product.at(place.nth(i / 2), i % 2 ? staged.y : staged.x);
      }
      release();
      MOE_UNROLL
      for (int i = 0; i < kHeld / 2; ++i) {
        if (place.nth(i) < rows) finish(place.nth(i), held[2 * i], held[2 * i + 1]);
      }
    } else {
      MOE_NO_UNROLL
      for (int row = place.row; row < rows; row += place.row_step) {
        finish(row, product.at(row, staged.x), product.at(row, staged.y));
      }
      release();
    }
  }

  // Activates all parts together, and writes the result as the next GEMM's stages hold it. Half a warp has the 128
  // activations of a row that make one step there. A tile has two such steps, or one if it is gated.
  template <bool kPlain>
  MOE_DEVICE void prepare(Work const& work, int const* slots, Settings<kPlain> settings) {
    Activation const& activation = settings.activation;
    int width = args_.outputs / 8, part_units = kPacks >> activation.gated, units = width >> activation.gated;
    int first_unit = work.output_tile * kParts<kForm> * part_units;
    Place place(kPacks);
    typename Format::Prepared result(args_.result, args_.rows, 8 * units);
    int2 staged = GateAndUp::packs(activation, place.unit & (part_units - 1), part_units);
    Cursor<2> last{staged_.count + 1};
    MOE_NO_UNROLL
    for (int i = 0; i < 2 >> activation.gated; ++i) {
      int step = first_unit / kPacks + i, unit = step * kPacks + place.unit;
      int2 packs = GateAndUp::packs(activation, unit, units);
      storage_.parts.wait(staged_), storage_.parts.wait(last);
      Staging product = storage_.staging(params_, i > 0 || place.unit >= part_units ? last : staged_);
      int rows = __shfl_sync(kWholeWarp, step * kPacks < units ? work.rows : 0, 0);
      MOE_NO_UNROLL
      for (int first = 0; first < rows; first += place.row_step) {
        int row = first + place.row;
        uint4 values{};
        if (row < rows && unit < units) {
          // There are no registers to keep the bias in.
          settings.load_bias(args_, int64_t(unshared(work.expert)) * width, packs);
          values = activate_unit(settings, work.first_row + row, slots + row, packs, product.at(row, staged.x),
                                 product.at(row, staged.y));
        }
        auto ready = Format::prepare(values);
        if (row < rows) result.store(work.first_row + row, step, place.unit, ready);
      }
    }
    release(), release();
    static_assert(kEpilogueThreads == 32 * Progress::kCountingWarps);
    if (kTakesProgress<Format>) args_.progress->count(work.expert, work.rows);
  }

  // The product is the unweighted gradient of the activation. Half a warp has a row at a time, and its lane n keeps
  // the weight of its n-th, and that weight's gradient.
  template <bool kPlain>
  MOE_DEVICE void differentiate(Work const& work, int const* slots, Settings<kPlain> settings) {
    constexpr int kAhead = SavedRows::kRows;
    constexpr int kAtOnce = kPlain ? 2 : 1;  // rows that a thread takes together, so that their waits overlap
    Activation const& activation = settings.activation;
    Place place(kPacks);
    int units = args_.outputs / 8, width = units << activation.gated;
    int passes = round_up(ceil_div(work.rows, place.row_step), kAtOnce);
    int first_unit = work.output_tile * 2 * kPacks + place.unit;
    auto* saved = static_cast<uint4 const*>(args_.pre_activation) + int64_t(work.first_row) * width;
    auto ring = [&](unsigned pass, int pack) -> uint4& {
      return storage_.extra<SavedRows>(params_).packs[pass % kAhead][pack][threadIdx.x % kEpilogueThreads];
    };
    // Into shared memory, since a wait for one load into registers would also be a wait for those after it.
    // Passes are counted on through the second part.
    auto fetch = [&](int pass) {
      int part = pass >= passes, row = place.nth(pass - part * passes), unit = first_unit + part * kPacks;
      int2 packs = GateAndUp::packs(activation, unit, units);
      bool exists = row < work.rows && unit < units;
      copy_pack(shared_address(&ring(pass, 0)), saved + row * width + packs.x, exists);
      copy_pack(shared_address(&ring(pass, 1)), saved + row * width + packs.y, exists);
      asm volatile("cp.async.commit_group;" ::: "memory");
    };
    MOE_UNROLL
    for (int pass = 0; pass < kAhead; ++pass) fetch(pass);
    int own_slot = slots[place.nth(place.unit)];
    float own_weight = weight_of(own_slot), own_sum = 0.f;

    MOE_NO_UNROLL
    for (int part = 0; part < 2; ++part) {
      int unit = first_unit + part * kPacks;
      int2 packs = GateAndUp::packs(activation, unit, units);
      if (unit < units) settings.load_bias(args_, int64_t(work.expert) * width, packs);
      Staging product = wait();
      MOE_NO_UNROLL
      for (int n = 0; n < passes; n += kAtOnce) {
        asm volatile("cp.async.wait_group %0;" ::"n"(kAhead - kAtOnce) : "memory");
        int pass = part * passes + n;
        auto exists = [&](int i) { return unit < units && place.nth(n + i) < work.rows; };
        Gradients rows[kAtOnce];
        MOE_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          GateAndUp pre = GateAndUp::from_packs(activation, ring(pass + i, 0), ring(pass + i, 1));
          Eight incoming{product.at(exists(i) ? place.nth(n + i) : 0, place.unit)};
          rows[i] = gradients(settings, incoming, pre, __shfl_sync(kWholeWarp, own_weight, n + i, kPacks));
        }
        // One butterfly sums both rows: the first in the even lanes, and the last in the odd ones.
        float first = exists(0) ? rows[0].weight : 0.f;
        if (!kPlain) first += through_down_bias(work, slots[place.nth(n)], unit);
        float last = kAtOnce == 1 ? first : exists(1) ? rows[kAtOnce - 1].weight : 0.f;
        float sum = place.unit % 2 ? last : first;
        sum += __shfl_xor_sync(kWholeWarp, place.unit % 2 ? first : last, 1);
        MOE_UNROLL
        for (int step = 2; step < kPacks; step *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
        if (place.unit / kAtOnce == n / kAtOnce) own_sum += sum;
        MOE_UNROLL
        for (int i = 0; i < kAtOnce; ++i) {
          fetch(pass + kAhead + i);
          int64_t at = work.first_row + place.nth(n + i);
          auto row_of = [&](void* array, int packs) { return static_cast<uint4*>(array) + at * packs; };
          if (exists(i) && args_.result) rows[i].pre_activation.store(activation, row_of(args_.result, width), packs);
          if (exists(i) && settings.weigh_inputs && args_.d_biased)
            rows[i].biased.store(activation, row_of(args_.d_biased, width), packs);
          if (exists(i) && args_.weighted) row_of(args_.weighted, units)[unit] = rows[i].weighted;
        }
      }
      release();
    }
    asm volatile("cp.async.wait_all;" ::: "memory");  // The last fetches, of zeros, must not land on the next tile's.
    if (args_.d_routing_weights && place.nth(place.unit) < work.rows)
      args_.d_routing_weights[int64_t(work.output_tile) * args_.slots + own_slot] = own_sum;
  }

  // What one unit of a row gives.
  struct Gradients {
    GateAndUp pre_activation, biased;
    uint4 weighted;
    float weight;  // its part of the sum
  };

  template <bool kPlain>
  static MOE_DEVICE Gradients gradients(Settings<kPlain> const& settings, Eight incoming, GateAndUp const& pre,
                                        float weight) {
    float gate[8], up[8];
    settings.weigh_and_bias(pre, weight, gate, up);
    Activated activated(settings.activation, gate, up);
    auto scaled = [&](float scale) {
      return GateAndUp{encode([&](int i) { return scale * incoming[i] * activated.by_gate[i]; }),
                       encode([&](int i) { return scale * incoming[i] * activated.by_up[i]; })};
    };
    float sum = 0.f, after = settings.weigh_inputs ? 1.f : weight;
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) {
      float by_input = activated.by_gate[i] * Eight{pre.gate}[i];
      if (settings.activation.gated) by_input += activated.by_up[i] * Eight{pre.up}[i];
      sum = fmaf(incoming[i], settings.weigh_inputs ? by_input : activated.values[i], sum);
    }
    return {scaled(weight), scaled(1.f), encode([&](int i) { return after * activated.values[i]; }), sum};
  }

  // A weight also multiplies the down projection's bias, whose columns the tiles share out.
  MOE_DEVICE float through_down_bias(Work const& work, int slot, int unit) const {
    int width = args_.down_bias ? args_.inputs / 8 : 0;
    float sum = 0.f;
    MOE_NO_UNROLL
    for (; unit < width; unit += 2 * kPacks * params_.ragged.rows.value) {
      Eight d_y = Eight::load(args_.activations, int64_t(slot / params_.top_k) * width + unit, true);
      Eight bias = Eight::load(args_.down_bias, int64_t(work.expert) * width + unit, true);
      MOE_UNROLL
      for (int i = 0; i < 8; ++i) sum += d_y[i] * bias[i];
    }
    return sum;
  }

  MOE_DEVICE Staging wait() {
    storage_.parts.wait(staged_);
    return storage_.staging(params_, staged_);
  }

  MOE_DEVICE void release() {
    storage_.parts.template release<1>(staged_);
    staged_.advance();
  }

  // Eight biases. Those of a quantised checkpoint may be float32, and are rounded as a cast would round them.
  static MOE_DEVICE uint4 bias_pack(GemmArguments const& args, int64_t index) {
    if (!kIsQuantized || !args.float32_bias) return static_cast<uint4 const*>(args.bias)[index];
    auto* halves = static_cast<Vector<4> const*>(args.bias) + 2 * index;
    Vector<4> wide[] = {halves[0], halves[1]};
    return encode([&](int i) { return wide[i / 4].at[i % 4]; });
  }

  MOE_DEVICE float weight_of(int slot) const {
    float weight = 1.f;
    if (args_.routing_weights)
      with_codec(args_.routing_dtype, [&](auto codec) { weight = load(codec, args_.routing_weights, slot); });
    return weight;
  }

  template <class Value>
  static MOE_DEVICE uint4 encode(Value value) {
    auto pair = [&](int i) { return encode_pair<kDtype>(value(i), value(i + 1)); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  Params const& params_;
  GemmArguments const& args_;
  Storage& storage_;
  Cursor<2> staged_;
};

}  // namespace moe_gate::experts
