// The two grouped GEMMs of the experts, and the tiles that they are cut into. Rows are slots sorted by expert.
//
//   linear   result[row] = matrices[expert] source(row)
//   outer    result[expert] = the sum over its rows of matrices[row] source(row)^T: a weight's gradient
//
// source(row) is a row of `sources`: its token's if there is an `order`, and else its own. It is gathered as it is
// loaded. `matrices` lies on wgmma's M and the sources on its N, which comes in steps of 8, so that a tile of `linear`
// can be as short as an expert's rows are. Every width is a multiple of 8, and every array starts on 16 bytes.
#pragma once

#include "common/dynamic_scheduler.cuh"
#include "common/tma.cuh"
#include "experts/activation.cuh"

namespace moe_gate::experts {

constexpr int kFewSlots = 256;
constexpr int kMostRows = 128, kRowGroup = 32;  // A stage has whole groups of sources, and a narrow one has one.
constexpr int kBlock = 64, kBlockBytes = kBlock * kTileRowBytes;  // of `matrices`: one wgmma's M by kTileDepth
constexpr int kPartOutputs = 2 * kBlock;                          // the epilogue takes a tile in parts of two blocks

// A kernel is one of these. Narrow is `linear` for a few rows an expert, where memory is the limit: its small tiles
// spread over more SMs.
enum class Form { kNarrow, kWide, kOuter };

template <Form kForm>
constexpr int kParts = kForm == Form::kNarrow ? 1 : 2;
template <Form kForm>
constexpr int kBlocks = 2 * kParts<kForm>;

// What `linear` does with a product.
enum class Epilogue : int {
  kStore,     // adds the bias
  kActivate,  // `result` is the activation of the up projection
  kGradient,  // the product is the activation's gradient, and `result` that of the pre-activation
};

struct GemmArguments {
  void const* sources;   // [tokens or rows, inputs]
  void const* matrices;  // linear: [experts, outputs, inputs]. outer: [rows, outputs]
  void* result;          // linear: [rows, outputs]. outer: [experts, outputs, inputs]
  int* offsets;          // [experts]: where each expert's rows end
  int* order;            // [slots]: each row's slot, or null
  int slots, rows;       // there are rows for the kept slots at least
  int experts, top_k, inputs, outputs;
  int transposed;  // each expert's matrix, or for outer its result, is [inputs, outputs]

  // Given `ids`, of kFewSlots at most, `linear` sorts them itself, and with `positions` writes that, `offsets` and
  // `order`. Without, it must follow a launch that did, and starts on its matrices before that one has ended.
  void const* ids;
  bool const* kept;
  int* positions;
  int int64_ids;

  Epilogue epilogue;
  Activation activation;
  int weigh_inputs;
  Dtype weights_dtype;
  void const* weights;   // [slots], or null for ones
  void const* bias;      // [experts, width], or null. Beside an activation it is the up projection's
  void* pre_activation;  // [rows, width], before weight and bias: kActivate writes it unless null, kGradient reads it

  // For kGradient. Any can be null.
  void const* down_bias;  // [experts, inputs]
  void* weighted;         // [rows, outputs]: the activation, times any weight that follows it
  void* d_biased;         // as `result`, but without the weight of `weigh_inputs`
  float* d_weights;       // [tiles of outputs, slots]: their sum is the gradient, for kept slots
};

struct Tiling {
  int ctas;
  int cluster;    // 2: neighbouring tiles of sources share the copies of their matrix
  int blocks;     // 4, or 2 for the narrow form, which with kStore may also leave the second out
  int rows;       // of sources in a tile, at most: a multiple of kRowGroup
  int band;       // clusters' tiles of sources that meet all of a matrix before the next ones do, to stay in L2
  int streaming;  // the matrices are read about once, and should leave L2 first
  int stages;     // at most
};

struct Params {
  CUtensorMap matrices, sources;
  GemmArguments args;
  Tiling tiling;
  RaggedGrid ragged;  // linear's tiles
  TileGrid dense;     // outer's: experts by tiles of outputs by clusters' tiles of inputs
  Divisor top_k;
  int stages, stage_bytes;
  int stagings, staging_bytes;
  bool copies_sources;   // by TMA, since they need no gathering
  bool is_plain_swiglu;  // with no bias, and the weight after it

  // Whether a part's first block is of the gate, and its second of the up projection below it.
  MOE_HOST_DEVICE bool has_halves() const {
    return args.epilogue == Epilogue::kActivate && args.activation.gated && !args.activation.interleaved;
  }
  template <Form kForm>
  MOE_DEVICE bool has_lone_block() const {
    return kForm == Form::kNarrow && tiling.blocks == 1;
  }
  MOE_HOST_DEVICE bool starts_early() const { return args.ids && !args.positions; }
};

// Calls body(flag) with a flag that the compiler knows.
template <class Body>
MOE_DEVICE void with_constant(bool flag, Body body) {
  if (flag) body(std::true_type{});
  else body(std::false_type{});
}

// A tile, as the scheduler announces it.
struct Work {
  int expert;  // negative after the last tile
  int output_tile;
  int first_row, rows;  // linear: the tile's. outer: the expert's
  int first_input;      // outer only
  int steps;            // of kTileDepth, along the dimension that is summed
};

}  // namespace moe_gate::experts
