// Dispatch, SwiGLU experts and combine behind one call from the host, whose time for a few tokens rivals the GPU's.
#pragma once

#include "permute/combine.cuh"
#include "permute/dispatch.cuh"
#include "permute/few_rows.cuh"
#include "permute/swiglu.cuh"

namespace moe_gate {

// The layer's arrays, or their gradients.
struct LayerArrays {
  void* x;             // [tokens, hidden]
  void* weights;       // [tokens, K]
  void* gate_up_proj;  // [experts, 2 * intermediate, hidden], or each expert's transposed
  void* down_proj;     // [experts, hidden, intermediate], likewise
  void* y;             // [tokens, hidden]
  void* steps;         // holds `Steps`
};

// moe_gate/cuda/few_tokens.py packs the same fields in the same order.
struct FewTokensArguments {
  SortArguments sort;     // its three outputs are left null, and lie in `Steps`
  LayerArrays values;     // the backward pass reads the projections and the steps
  LayerArrays gradients;  // those of x and the projections may be null
  int top_k, hidden, intermediate;
  int gate_up_transposed, down_transposed;
  Dtype dtype, weights_dtype;
};

// What lies between the steps, in one allocation. moe_gate/cuda/few_tokens.py knows its size.
struct Steps {
  uint16_t *rows, *gate_up, *activation, *results;
  float* weights;
  int *positions, *offsets, *counts;

  Steps(FewTokensArguments const& args, void* memory) {
    int64_t slots = args.sort.slots;
    rows = static_cast<uint16_t*>(memory);
    gate_up = rows + slots * args.hidden;
    activation = gate_up + slots * 2 * args.intermediate;
    results = activation + slots * args.intermediate;
    weights = reinterpret_cast<float*>(results + slots * args.hidden);
    positions = reinterpret_cast<int*>(weights + slots);
    offsets = positions + slots;
    counts = offsets + args.sort.experts;
  }
};

struct CastArguments {
  void const* source;
  Dtype source_dtype;
  void* result;
  Dtype result_dtype;
  int size;
};

__global__ void __launch_bounds__(kRowThreads) cast_kernel(__grid_constant__ CastArguments const args) {
  int i = blockIdx.x * kRowThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (i >= args.size) return;
  float value;
  with_codec(args.source_dtype, [&](auto codec) { value = load(codec, args.source, i); });
  with_codec(args.result_dtype, [&](auto codec) { store(codec, args.result, i, value); });
}

class FewTokens {
 public:
  explicit FewTokens(FewTokensArguments const& args) : args_(args), saved_(args, args.values.steps) {}

  cudaError_t forward() const {
    LayerArrays const& values = args_.values;
    SortArguments sort = args_.sort;
    sort.positions = saved_.positions, sort.offsets = saved_.offsets, sort.counts = saved_.counts;
    MOE_TRY(launch_dispatch({sort, values.x, saved_.rows, tokens(), args_.top_k, args_.hidden}));
    MOE_TRY(product(gate_up(), saved_.rows, saved_.gate_up));
    MOE_TRY(swiglu(nullptr, saved_.activation));
    MOE_TRY(product(down(), saved_.activation, saved_.results));
    MOE_TRY(cast(values.weights, args_.weights_dtype, saved_.weights, Dtype::kFloat32));
    return combine(saved_.results, saved_.weights, values.y);
  }

  cudaError_t backward() const {
    LayerArrays const& gradients = args_.gradients;
    Steps d(args_, gradients.steps);
    MOE_TRY(launch_combine_backward({queue(), gradients.y, saved_.results, saved_.weights, saved_.positions, end(),
                                     d.results, d.weights, tokens(), args_.top_k, args_.hidden, args_.dtype}));
    MOE_TRY(product(down().reversed(), d.results, d.activation));
    if (gradients.down_proj) MOE_TRY(outer(down(), saved_.activation, d.results, gradients.down_proj));
    MOE_TRY(swiglu(d.activation, d.gate_up));
    if (gradients.gate_up_proj) MOE_TRY(outer(gate_up(), saved_.rows, d.gate_up, gradients.gate_up_proj));
    if (gradients.x) {
      MOE_TRY(product(gate_up().reversed(), d.gate_up, d.rows));
      MOE_TRY(combine(d.rows, nullptr, gradients.x));
    }
    return cast(d.weights, Dtype::kFloat32, gradients.weights, args_.weights_dtype);
  }

 private:
  struct Projection {
    void const* weights;
    int inputs, outputs, transposed;

    Projection reversed() const { return {weights, outputs, inputs, !transposed}; }
  };

  Projection gate_up() const {
    return {args_.values.gate_up_proj, args_.hidden, 2 * args_.intermediate, args_.gate_up_transposed};
  }
  Projection down() const { return {args_.values.down_proj, args_.intermediate, args_.hidden, args_.down_transposed}; }

  Queue queue() const { return args_.sort.queue; }
  int tokens() const { return args_.sort.slots / args_.top_k; }
  int const* end() const { return saved_.offsets + args_.sort.experts - 1; }

  FewRowsArguments on_rows(Projection p, void const* rows, void const* other, void* result) const {
    int count = args_.sort.slots, experts = args_.sort.experts;
    return {queue(), rows,     other,     saved_.offsets, result,     count,
            experts, p.inputs, p.outputs, p.transposed,   args_.dtype};
  }

  cudaError_t product(Projection p, void const* rows, void* result) const {
    return launch_few_rows(on_rows(p, rows, p.weights, result));
  }

  // The gradient is laid out as the weights are.
  cudaError_t outer(Projection p, void const* rows, void const* d_result, void* gradient) const {
    return launch_few_rows_outer(p.transposed ? on_rows(p.reversed(), d_result, rows, gradient)
                                              : on_rows(p, rows, d_result, gradient));
  }

  cudaError_t swiglu(void const* d_activation, void* result) const {
    return launch_swiglu(
        {queue(), saved_.gate_up, d_activation, end(), result, args_.sort.slots, args_.intermediate, args_.dtype});
  }

  cudaError_t combine(void const* rows, float const* weights, void* y) const {
    return launch_combine(
        {queue(), rows, weights, saved_.positions, end(), y, tokens(), args_.top_k, args_.hidden, args_.dtype});
  }

  cudaError_t cast(void const* source, Dtype from, void* result, Dtype to) const {
    int slots = args_.sort.slots;
    return launch<cast_kernel>(Cell::geometry(slots, 1), queue(), CastArguments{source, from, result, to, slots});
  }

  FewTokensArguments const& args_;
  Steps saved_;
};

inline cudaError_t launch_few_tokens(FewTokensArguments const& args) { return FewTokens(args).forward(); }
inline cudaError_t launch_few_tokens_backward(FewTokensArguments const& args) { return FewTokens(args).backward(); }

}  // namespace moe_gate
