// What a library for quantised weights launches: `linear`, the decode kernels, and `expand` for the backward pass.
// `Config` has Format.
#pragma once

#include "experts/decode.cuh"
#include "experts/gemm.cuh"
#include "experts/quantized/producer.cuh"

namespace moe_gate::experts {
namespace quantized {

// The part of a `Format` that all quantised ones share.
template <class Derived>
struct Shared {
  static constexpr bool kIsQuantized = true, kHasRowsOnM = false;
  static constexpr int kDepth = quantized::kDepth;

  using Prepared = PreparedRows<Derived>;
  template <Form kForm>
  using WeightLoader = quantized::WeightLoader<Derived, kForm>;
  template <Form kForm>
  using ActivationLoader = quantized::ActivationLoader<Derived, kForm>;
};

// An e8m0 scale.
MOE_DEVICE float power_of_two(unsigned exponent) {
  return __uint_as_float(exponent == 255 ? 0x7fffffff : max(exponent << 23, 1u << 22));
}

struct PrepareArguments {
  uint4 const* values;
  void const* prepared;
  int rows, inputs;
  bool starts_early;  // The launch before is our sort, which touches neither array, so the two run side by side.
  int* cleared;
  int cleared_words;
};

constexpr int kPrepareRows = 4;  // that a thread has in flight

// A thread has one pack of a few rows. The packs run on to the end of the last step.
template <class Format>
__global__ void __launch_bounds__(kRowThreads) prepare_kernel(__grid_constant__ PrepareArguments const args) {
  PreparedRows<Format> result(args.prepared, args.rows, args.inputs);
  Cell cell(result.steps * kStepPacks);
  int64_t first_row = cell.row * kPrepareRows, packs = args.inputs / 8;
  if (!args.starts_early) wait_for_previous_kernel();
  for (int i = threadIdx.x; blockIdx.x == 0 && i < args.cleared_words; i += kRowThreads) args.cleared[i] = 0;
  uint4 values[kPrepareRows] = {};
  MOE_UNROLL
  for (int i = 0; i < kPrepareRows; ++i) {
    if (first_row + i < args.rows && cell.column < packs)
      values[i] = __ldcg(args.values + (first_row + i) * packs + cell.column);
  }
  MOE_UNROLL
  for (int i = 0; i < kPrepareRows; ++i) {
    auto ready = Format::prepare(values[i]);
    if (first_row + i < args.rows)
      result.store(first_row + i, cell.column / kStepPacks, cell.column % kStepPacks, ready);
  }
  if (args.starts_early && blockIdx.x == 0) wait_for_previous_kernel();  // The GEMM waits for this kernel alone.
}

constexpr int kExpandRows = 8;  // that a thread has in flight

// A thread has one pack of a few outputs. The grid's second dimension is the experts.
template <class Format>
__global__ void __launch_bounds__(kRowThreads) expand_kernel(__grid_constant__ GemmArguments const args) {
  int packs = args.inputs / 8;
  Cell cell(packs);
  int first_output = int(cell.row) * kExpandRows;
  wait_for_previous_kernel();
  if (first_output >= args.outputs) return;
  uint4 weights[kExpandRows];
  MOE_UNROLL
  for (int i = 0; i < kExpandRows; ++i)
    weights[i] = Format::expand(args, args.first_expert + blockIdx.y, first_output + i, cell.column);
  auto* result = static_cast<uint4*>(args.result) + (int64_t(blockIdx.y) * args.outputs + first_output) * packs;
  MOE_UNROLL
  for (int i = 0; i < kExpandRows; ++i) result[i * packs + cell.column] = weights[i];
}

// The end of `launch_linear`, once the format has chosen a kernel for the tiling.
template <class Format, Form kForm>
cudaError_t launch_form(Queue queue, Params& params) {
  GemmArguments const& args = params.args;
  MOE_TRY((encode_weights<Format, kForm>(params.weights, args)));
  params.copies_activations = kForm == Form::kWide && !args.order;
  if (params.copies_activations) {
    int columns = ceil_div(args.inputs, kDepth) * Format::kRowBytes / 2;
    MOE_TRY(encode_tiles(params.activations, {args.activations, args.rows, columns, columns}, params.tiling.rows));
  }
  return launch_gemm<Format, kForm>(queue, params);
}

}  // namespace quantized

template <class Config>
cudaError_t launch_linear(Queue queue, GemmArguments const& args, Tiling const& tiling) {
  using namespace quantized;
  using Format = typename Config::Format;
  Params params = make_params(args, tiling);
  params.part_step = params.has_halves() ? kBlock : kPartOutputs;
  params.block_step = params.has_halves() ? args.outputs / 2 : kBlock;
  params.activation_rows = args.order ? args.slots / args.top_k : args.rows;
  int steps = ceil_div(args.inputs, kDepth);
  if (args.unprepared) {
    PrepareArguments prepare{static_cast<uint4 const*>(args.unprepared),
                             args.activations,
                             params.activation_rows,
                             args.inputs,
                             args.follows_sort != 0,
                             reinterpret_cast<int*>(args.progress),
                             Progress::words(args.experts)};
    Geometry geometry = Cell::geometry(ceil_div(prepare.rows, kPrepareRows), steps * kStepPacks);
    MOE_TRY(launch<prepare_kernel<Format>>(geometry, queue, prepare));
  }
  params.stagings = args.prepares_result ? 2 : tiling.stagings;
  return Format::launch(queue, params);
}

// Dequantises the experts from `first_expert` up to `end_expert` into `result`.
template <class Config>
cudaError_t launch_expand(Queue queue, GemmArguments const& args) {
  Geometry geometry = Cell::geometry(args.outputs / quantized::kExpandRows, args.inputs / 8);
  geometry.ctas.y = args.end_expert - args.first_expert;
  return launch<quantized::expand_kernel<typename Config::Format>>(geometry, queue, args);
}

}  // namespace moe_gate::experts
