// The warpgroup that takes a product from shared memory to its place, while the next tile is multiplied.
// A thread has one unit of eight columns, in every few rows. It reads what it can before it waits for the product.
#pragma once

#include "experts/storage.cuh"

namespace moe_gate::experts {

template <Dtype kDtype>
class TileEpilogue {
 public:
  MOE_DEVICE TileEpilogue(Params const& params, Storage& storage)
      : params_(params), args_(params.args), storage_(storage) {}

  MOE_DEVICE void linear(Work const& work, int const* slots) {
    if (args_.epilogue == Epilogue::kActivate) return activate(work, slots);
    if (args_.epilogue == Epilogue::kGradient) return differentiate(work, slots);
    int units = params_.tile_outputs() / 8;
    store(units, work.first_row, work.rows, work.output_tile * units, args_.outputs / 8, work.expert);
  }

  MOE_DEVICE void outer(Work const& work) {
    int2 first = {work.output_tile * params_.tile_outputs(), work.first_input};
    int2 tile = {params_.tile_outputs(), kMostRows}, shape = {args_.outputs, args_.inputs};
    if (args_.transposed) first = {first.y, first.x}, tile = {tile.y, tile.x}, shape = {shape.y, shape.x};
    int64_t first_row = int64_t(work.expert) * shape.x + first.x;
    store(tile.y / 8, first_row, least(tile.x, shape.x - first.x), first.y / 8, shape.y / 8, work.expert);
  }

 private:
  using Eight = Pack<Codec<kDtype>, true>;

  // A thread's place in a tile that is `units` wide, a power of two.
  struct Place {
    int unit, row, row_step;

    MOE_DEVICE explicit Place(int units) {
      int thread = threadIdx.x % kEpilogueThreads, shift = __ffs(units) - 1;
      unit = thread & (units - 1), row = thread >> shift, row_step = kEpilogueThreads >> shift;
    }
  };

  // A row's inputs to eight activations.
  struct Inputs {
    float gate[8], up[8];

    MOE_DEVICE Inputs(GateAndUp const& product, float scale, GateAndUp const& bias) {
      MOE_UNROLL
      for (int i = 0; i < 8; ++i) {
        gate[i] = fmaf(scale, Eight{product.gate}[i], Eight{bias.gate}[i]);
        up[i] = fmaf(scale, Eight{product.up}[i], Eight{bias.up}[i]);
      }
    }
  };

  MOE_DEVICE void store(int units, int64_t first_row, int rows, int first_unit, int width, int expert) {
    Place place(units);
    int unit = first_unit + place.unit;
    if (unit >= width) rows = 0;
    Eight bias = Eight::load(args_.bias, int64_t(expert) * width + unit, args_.bias && rows > 0);
    uint4* column = static_cast<uint4*>(args_.result) + first_row * width + unit;
    with_product(units, [&](Staging product) {
      _Pragma("unroll 4") for (int row = place.row; row < rows; row += place.row_step) {
        Eight values{product.at(row, place.unit)};
        if (args_.bias) values.word = encode([&](int i) { return values[i] + bias[i]; });
        column[int64_t(row) * width] = values.word;
      }
    });
  }

  MOE_DEVICE void activate(Work const& work, int const* slots) {
    Activation const& activation = args_.activation;
    int tile_packs = params_.tile_outputs() / 8, width = args_.outputs / 8;
    int tile_units = tile_packs >> activation.gated, units = width >> activation.gated;
    Place place(tile_units);
    int unit = work.output_tile * tile_units + place.unit, rows = unit < units ? work.rows : 0;
    int2 staged = GateAndUp::packs(activation, place.unit, tile_units),
         packs = GateAndUp::packs(activation, unit, units);
    GateAndUp bias = load_bias(work.expert, width, packs, rows > 0);
    with_product(tile_packs, [&](Staging product) {
      MOE_NO_UNROLL
      for (int row = place.row; row < rows; row += place.row_step) {
        int64_t at = work.first_row + row;
        uint4 first = product.at(row, staged.x), second = product.at(row, staged.y);
        if (args_.pre_activation) {
          uint4* saved = static_cast<uint4*>(args_.pre_activation) + at * width;
          saved[packs.x] = first;
          if (activation.gated) saved[packs.y] = second;
        }
        float scale = args_.weigh_inputs ? weight_of(slots[row]) : 1.f;
        Inputs inputs(GateAndUp::from_packs(activation, first, second), scale, bias);
        Activated activated(activation, inputs.gate, inputs.up);
        static_cast<uint4*>(args_.result)[at * units + unit] = encode([&](int i) { return activated.values[i]; });
      }
    });
  }

  // The product is the unweighted gradient of the activation. A warp has a row, so the tile must have four blocks.
  MOE_DEVICE void differentiate(Work const& work, int const* slots) {
    Activation const& activation = args_.activation;
    Place place(32);
    int units = args_.outputs / 8, width = units << activation.gated, unit = work.output_tile * 32 + place.unit;
    bool exists = unit < units;
    int2 packs = GateAndUp::packs(activation, exists ? unit : 0, units);
    GateAndUp bias = load_bias(work.expert, width, packs, true);
    auto saved = [&](int row) {
      return static_cast<uint4 const*>(args_.pre_activation) + int64_t(work.first_row + row) * width;
    };
    for (int row = place.row; row < work.rows; row += place.row_step) {
      if (place.unit % 2 == 0 || activation.interleaved)
        prefetch_line(saved(row) + packs.x), prefetch_line(saved(row) + packs.y);
    }

    with_product(32, [&](Staging product) {
      uint4 first, second;
      float next_weight;
      auto fetch = [&](int row) {
        if (row < work.rows)
          first = saved(row)[packs.x], second = saved(row)[packs.y], next_weight = weight_of(slots[row]);
      };
      fetch(place.row);
      MOE_NO_UNROLL
      for (int row = place.row; row < work.rows; row += place.row_step) {
        GateAndUp const pre = GateAndUp::from_packs(activation, first, second);
        float const weight = next_weight, after = args_.weigh_inputs ? 1.f : weight;
        fetch(row + place.row_step);
        Eight const incoming{product.at(row, place.unit)};
        Inputs inputs(pre, args_.weigh_inputs ? weight : 1.f, bias);
        Activated activated(activation, inputs.gate, inputs.up);
        float d_gate[8], d_up[8], d_weight = 0.f;
        MOE_UNROLL
        for (int i = 0; i < 8; ++i)
          d_gate[i] = incoming[i] * activated.by_gate[i], d_up[i] = incoming[i] * activated.by_up[i];
        if (args_.weigh_inputs) {
          MOE_UNROLL
          for (int i = 0; i < 8; ++i) {
            d_weight += d_gate[i] * Eight{pre.gate}[i] + (activation.gated ? d_up[i] * Eight{pre.up}[i] : 0.f);
          }
        } else {
          MOE_UNROLL
          for (int i = 0; i < 8; ++i) d_weight += incoming[i] * activated.values[i];
        }

        int64_t at = work.first_row + row;
        auto store_scaled = [&](void* array, float scale) {
          GateAndUp{encode([&](int i) { return scale * d_gate[i]; }), encode([&](int i) { return scale * d_up[i]; })}
              .store(activation, static_cast<uint4*>(array) + at * width, packs);
        };
        if (exists && args_.result) store_scaled(args_.result, weight);
        if (exists && args_.d_biased) store_scaled(args_.d_biased, 1.f);
        if (exists && args_.weighted) {
          static_cast<uint4*>(args_.weighted)[at * units + unit] =
              encode([&](int i) { return after * activated.values[i]; });
        }
        if (args_.d_weights) add_to_weight_gradient(work, slots[row], unit, exists ? d_weight : 0.f);
      }
    });
  }

  // By a warp. A weight also multiplies the down projection's bias, whose columns the tiles share out.
  MOE_DEVICE void add_to_weight_gradient(Work const& work, int slot, int unit, float sum) const {
    if (args_.down_bias) {
      int width = args_.inputs / 8;
      MOE_NO_UNROLL
      for (; unit < width; unit += 32 * params_.ragged.rows.value) {
        Eight d_y = Eight::load(args_.sources, int64_t(slot / params_.top_k) * width + unit, true);
        Eight bias = Eight::load(args_.down_bias, int64_t(work.expert) * width + unit, true);
        MOE_UNROLL
        for (int i = 0; i < 8; ++i) sum += d_y[i] * bias[i];
      }
    }
    sum = RowLayout<32, 1, 1>::sum(sum);
    if (threadIdx.x % 32 == 0) args_.d_weights[int64_t(work.output_tile) * args_.slots + slot] = sum;
  }

  template <class Body>
  MOE_DEVICE void with_product(int packs, Body body) {
    storage_.staging_ring.wait(staged_);
    body(storage_.staging(params_, packs));
    storage_.staging_ring.template release<1>(staged_);
    staged_.advance();
  }

  MOE_DEVICE GateAndUp load_bias(int expert, int width, int2 packs, bool wanted) const {
    auto pack = [&](int at) {
      return Eight::load(args_.bias, int64_t(expert) * width + at, wanted && args_.bias).word;
    };
    return GateAndUp::from_packs(args_.activation, pack(packs.x), pack(packs.y));
  }

  MOE_DEVICE float weight_of(int slot) const {
    float weight = 1.f;
    if (args_.weights) with_codec(args_.weights_dtype, [&](auto codec) { weight = load(codec, args_.weights, slot); });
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
  Cursor<1> staged_;
};

}  // namespace moe_gate::experts
