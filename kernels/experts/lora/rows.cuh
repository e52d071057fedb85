// The adapters' two elementwise steps. A thread has one pack of a row's result, and rows that are not kept are skipped.
#pragma once

#include "experts/problem.cuh"

namespace moe_gate::experts {
namespace lora {

MOE_DEVICE bool is_kept(GemmArguments const& args, int64_t row) {
  return row < Segments{args.offsets, args.experts, args.rows}.begin(args.experts);
}

MOE_DEVICE float weight_of_row(GemmArguments const& args, int64_t row) {
  float weight;
  with_codec(args.routing_dtype, [&](auto codec) { weight = load(codec, args.routing_weights, args.order[row]); });
  return weight;
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kRowThreads) weigh_kernel(__grid_constant__ GemmArguments const args) {
  using Eight = Pack<Codec<kDtype>, true>;
  Cell cell(args.outputs / 8);
  wait_for_previous_kernel();
  if (!is_kept(args, cell.row)) return;
  Eight values = Eight::load(args.activations, cell.index, true);
  float weight = weight_of_row(args, cell.row);
  Eight::store(args.result, cell.index, [&](int i) { return weight * values[i]; });
}

// The first expert whose rows end after this one.
MOE_DEVICE int expert_of_row(GemmArguments const& args, int64_t row) {
  int low = 0;
  for (int high = args.experts - 1; low < high;) {
    int middle = (low + high) / 2;
    if (args.offsets[middle] > row) high = middle;
    else low = middle + 1;
  }
  return low;
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kRowThreads) activate_kernel(__grid_constant__ GemmArguments const args) {
  using Eight = Pack<Codec<kDtype>, true>;
  Activation const& activation = args.activation;
  int width = args.outputs / 8, units = width >> activation.gated;
  Cell cell(units);
  wait_for_previous_kernel();
  if (!is_kept(args, cell.row)) return;
  int2 packs = GateAndUp::packs(activation, cell.column, units);
  auto load_pair = [&](void const* array, int64_t row) {
    auto* values = static_cast<uint4 const*>(array) + row * width;
    return GateAndUp::from_packs(activation, values[packs.x], values[packs.y]);
  };
  auto add = [](uint4 a, uint4 b) {
    uint4 sum;
    Eight::store(&sum, 0, [&](int i) { return Eight{a}[i] + Eight{b}[i]; });
    return sum;
  };
  GateAndUp product = load_pair(args.pre_activation, cell.row), change = load_pair(args.activations, cell.row);
  GateAndUp bias = args.bias ? load_pair(args.bias, expert_of_row(args, cell.row)) : GateAndUp{};
  float weight = args.weigh_inputs ? weight_of_row(args, cell.row) : 1.f, gate[8], up[8];
  product = {add(product.gate, change.gate), add(product.up, change.up)};
  product.store(activation, static_cast<uint4*>(args.pre_activation) + cell.row * width, packs);
  MOE_UNROLL
  for (int i = 0; i < 8; ++i) {
    gate[i] = fmaf(weight, Eight{product.gate}[i], Eight{bias.gate}[i]);
    up[i] = fmaf(weight, Eight{product.up}[i], Eight{bias.up}[i]);
  }
  activate_in_place(activation, gate, up);
  Eight::store(args.result, cell.index, [&](int i) { return gate[i]; });
}

}  // namespace lora

// `result` is `activations`, with each row times its slot's weight. Both are [rows, outputs].
template <class Config>
cudaError_t launch_weigh_rows(Queue queue, GemmArguments const& args) {
  return launch<lora::weigh_kernel<Config::Format::kDtype>>(Cell::geometry(args.rows, args.outputs / 8), queue, args);
}

// For a quantised up projection, whose GEMM cannot take an adapter. It adds the adapter's `activations` to that GEMM's
// `pre_activation` in place, and does the rest of what `Epilogue::kActivate` does.
template <class Config>
cudaError_t launch_add_and_activate(Queue queue, GemmArguments const& args) {
  Geometry geometry = Cell::geometry(args.rows, args.outputs / 8 >> args.activation.gated);
  return launch<lora::activate_kernel<Config::Format::kDtype>>(geometry, queue, args);
}

}  // namespace moe_gate::experts
