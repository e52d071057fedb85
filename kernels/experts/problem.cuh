// The two grouped GEMMs of the experts, and the tiles that they are cut into. Rows are slots sorted by expert.
//
//   linear            result[row] = weights[expert] activation(row)
//   weight_gradient   result[expert] = the sum over its rows of weights[row] activation(row)^T
//
// activation(row) is a row of `activations`: its token's if there is an `order`, and else its own. It is gathered as it
// is loaded. The weights lie on wgmma's M and the activations on its N, which comes in steps of 8, so that a tile of
// `linear` can be as short as an expert's rows are. Every array starts on 16 bytes. Every width is a multiple of 8, or
// of 32 for quantised weights.
#pragma once

#include "common/dynamic_scheduler.cuh"
#include "common/tma.cuh"
#include "experts/activation.cuh"
#include "experts/progress.cuh"

namespace moe_gate::experts {

constexpr int kMostOwnSort = 256;               // slots that a GEMM can sort by itself
constexpr int kMostRows = 128, kRowGroup = 32;  // of a tile. A narrow tile has one group
constexpr int kMostShortRows = 48;              // Tiles of 4-bit weights with no more rows take the short form.
constexpr int kBlock = 64;                      // outputs of one wgmma
constexpr int kPartOutputs = 2 * kBlock;        // the epilogue takes a tile in parts of two blocks

// A kernel is one of these, and all but the last are `linear`. Narrow and short are for a few rows an expert, where
// memory should be the limit:
//
//   narrow   for 16-bit weights. Its small tiles spread over more SMs.
//   short    for 4-bit weights. Two warpgroups cannot widen them as fast as they come, so it has four.
enum class Form { kNarrow, kShort, kWide, kWeightGradient };

template <Form kForm>
constexpr int kParts = kForm == Form::kNarrow ? 1 : 2;
template <Form kForm>
constexpr int kBlocks = 2 * kParts<kForm>;
template <Form kForm>
constexpr int kMathWarpgroups = kForm == Form::kShort ? 4 : 2;
template <Form kForm>
constexpr int kOwnBlocks = kBlocks<kForm> / kMathWarpgroups<kForm>;
// In the short form, one step is too little work for a barrier.
template <Form kForm>
constexpr int kStageSteps = kForm == Form::kShort ? 2 : 1;
template <class Format, Form kForm>
constexpr int kMostRowsOf = kForm == Form::kNarrow  ? kRowGroup
                            : kForm == Form::kShort ? kMostShortRows
                                                    : Format::kMostRows;

// Where `linear` learns which rows belong to which expert.
enum class Sort : int {
  kGiven,   // It reads `offsets` and `order`.
  kOwn,     // It sorts `ids`, and writes `offsets`, `order` and `positions`.
  kRepeat,  // It sorts `ids` again, since the launch of kOwn before it may not have ended.
};

// What `linear` does with a product.
enum class Epilogue : int {
  kStore,     // adds the bias
  kActivate,  // `result` is the activation of the up projection
  kGradient,  // the product is the activation's gradient, and `result` that of the pre-activation
};

struct GemmArguments {
  void const* activations;  // [tokens or rows, inputs]
  void const* weights;      // linear: [experts, outputs, inputs]. weight_gradient: [rows, outputs]
  void* result;             // linear: [rows, outputs]. weight_gradient: [experts, outputs, inputs]
  int* offsets;             // [experts]: where each expert's rows end
  int* order;               // [slots]: each row's slot, or null
  int slots, rows;          // there are rows for the kept slots at least
  int experts, top_k, inputs, outputs;
  int transposed;  // each expert's weights, or their gradient, are [inputs, outputs]

  // `weights` holds only the experts from `first_expert` up to `end_expert`, and the others' rows are left alone.
  int first_expert, end_expert;
  int zeroes_tail;  // kStore also writes zeros to the rows past the last offset

  // The launch before is ours and writes only `activations`, so the routing and the weights are read while it runs.
  int only_activations_are_new;

  Sort sort;
  int int64_ids;
  void const* ids;         // [slots]
  bool const* kept;        // [slots], or null if all are
  int* positions;          // [slots]: each slot's row
  void const* expert_map;  // [mapped_experts]: each id's place among the `experts`, or null
  int mapped_experts, int64_map;

  Epilogue epilogue;
  Activation activation;
  int weigh_inputs;
  Dtype routing_dtype;
  void const* routing_weights;  // [slots], or null for ones
  void const* bias;             // [experts, width], or null. Beside an activation it is the up projection's
  void* pre_activation;  // [rows, width], before weight and bias: kActivate writes it unless null, kGradient reads it

  // For kGradient. Any can be null.
  void const* down_bias;     // [experts, inputs]
  void* weighted;            // [rows, outputs]: the activation, times any weight that follows it
  void* d_biased;            // as `result`, but without the weight of `weigh_inputs`
  float* d_routing_weights;  // [tiles of outputs, slots]: their sum is the gradient, for kept slots

  // For quantised weights. quantized/operands.cuh says what it is to prepare activations.
  void const* scales;
  void const* unprepared;  // if not null, the launch first prepares these 16-bit activations into `activations`
  int follows_sort;        // the launch before is our sort, and `unprepared` is older than that
  int prepares_result;     // kActivate writes its result prepared, for the same format
  int scale_halves;        // fp8: the two halves of the outputs have blocks of scales of their own
  int exponent_scales;     // fp8: the scales are e8m0, and not float32
  int float32_bias;
  Progress* progress;  // required for quantised weights. The two projections of a layer share one
  int awaited_tiles;   // the down projection waits for so many tiles of each row, and not for the whole launch before

  // An adapter of 16-bit weights: `linear` adds factor[expert]^T narrow[row] to the product, as further steps of its
  // sum.
  int rank;            // a multiple of 16, or 0
  void const* narrow;  // [rows, rank]
  void const* factor;  // [experts, rank, outputs], of all experts
};

struct Tiling {
  int ctas;
  int cluster;    // 2: neighbouring tiles of rows share the copies of their weights, if the kernel has kPairs
  int blocks;     // 4, or 2 for the narrow form, or 1 if that leaves its second warpgroup idle
  int rows;       // in a tile, at most: a multiple of 8, of 16 above 96, and for 16-bit weights of kRowGroup
  int band;       // clusters' tiles of rows that meet all of an expert's weights before the next ones do, to stay in L2
  int streaming;  // the weights are read about once, and should leave L2 first
  int stages;     // at most
  int stagings;   // of a quantised tile whose result is not prepared: 1 leaves room for another stage
  int chunk;      // 4-bit weights: the most bytes of an output's scales in one copy. A multiple of 16, up to 48
  int draws;      // a CTA with quantised weights and no pair draws its next tile when it is ready for one
  int run;        // quantised weights: the consecutive tiles of outputs, for the same rows, that a CTA takes at once
};

struct Params {
  CUtensorMap weights, activations;
  GemmArguments args;
  Tiling tiling;
  RaggedGrid ragged;  // linear's tiles
  TileGrid dense;     // weight_gradient's: experts by tiles of outputs by clusters' tiles of inputs
  Divisor top_k;
  int output_tiles;  // of an expert. `ragged` counts runs of them
  int stages, stage_bytes;
  int stagings, staging_bytes;
  int scale_stages, scale_bytes, scales_start, chunk_steps;
  int activation_rows;
  int part_step, block_step;  // for quantised weights: the outputs from a part of a tile to the next, and within a part
  bool copies_activations;    // by TMA, since they need no gathering
  bool is_plain_swiglu;       // with no bias, and the weight after it
  CUtensorMap factor, narrow;

  // Whether a part's first half is of the gate, and its second of the up projection below it.
  MOE_HOST_DEVICE bool has_halves() const {
    return args.epilogue == Epilogue::kActivate && args.activation.gated && !args.activation.interleaved;
  }
  template <Form kForm>
  MOE_DEVICE bool has_lone_block() const {
    return kForm == Form::kNarrow && tiling.blocks == 1;
  }
};

// The registers that a thread of each kind of warp keeps, in a kernel that launches four warpgroups with 128 each.
struct Registers {
  int producer, math;

  constexpr int epilogue() const { return 4 * 128 - producer - 2 * math; }
};

// Calls body(flag) with a flag that the compiler knows.
template <class Body>
MOE_DEVICE void with_constant(bool flag, Body body) {
  if (flag) body(std::true_type{});
  else body(std::false_type{});
}

// The same value. The compiler works out what follows from it here, and keeps no register for that from elsewhere.
MOE_DEVICE uint32_t unshared(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// A tile, as the scheduler announces it.
struct Work {
  int expert;  // negative after the last tile
  int output_tile;
  int first_row, rows;  // linear: the tile's. weight_gradient: the expert's
  union {
    int first_input;  // weight_gradient
    int expert_rows;  // linear: the rows to wait for, or 0 if the tile before has waited for them
  };
  int steps;  // along the dimension that is summed
};

}  // namespace moe_gate::experts
