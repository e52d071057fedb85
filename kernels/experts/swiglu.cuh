// silu(gate) * up between the experts' two GEMMs, and its gradient. Rows at or past `end` are not read, and give zero.
#pragma once

#include "common/pack.cuh"

namespace moe_gate {

struct SwigluArguments {
  void const* gate_up;   // [rows, 2, width]
  void const* d_hidden;  // [rows, width], in the backward pass only
  int const* end;        // the last offset
  void* result;          // [rows, width], or in the backward pass the gradient of `gate_up`
  int rows, width;
  Dtype dtype;
};

MOE_DEVICE float logistic(float x) { return reciprocal(1.f + fast_exp(-x)); }

template <bool kWide, bool kBackward>
__global__ void __launch_bounds__(kRowThreads) swiglu_kernel(__grid_constant__ Packed<SwigluArguments> const args) {
  Cell cell(args.packs);
  wait_for_previous_kernel();
  if (cell.row >= args.rows) return;
  bool kept = cell.row < *args.end;
  int64_t gate_at = cell.index + cell.row * args.packs, up_at = gate_at + args.packs;

  with_codec(args.dtype, [&](auto codec) {
    using Values = Pack<decltype(codec), kWide>;
    Values gate = Values::load(args.gate_up, gate_at, kept), up = Values::load(args.gate_up, up_at, kept);
    if constexpr (kBackward) {
      Values d_hidden = Values::load(args.d_hidden, cell.index, kept);
      float s[Values::kSize];
      MOE_UNROLL
      for (int i = 0; i < Values::kSize; ++i) s[i] = logistic(gate[i]);
      Values::store(args.result, gate_at,
                    [&](int i) { return d_hidden[i] * up[i] * s[i] * (1.f + gate[i] * (1.f - s[i])); });
      Values::store(args.result, up_at, [&](int i) { return d_hidden[i] * gate[i] * s[i]; });
    } else {
      Values::store(args.result, cell.index, [&](int i) { return gate[i] * logistic(gate[i]) * up[i]; });
    }
  });
}

inline cudaError_t launch_swiglu(Queue queue, SwigluArguments const& args) {
  Packing packing(args.width, args.dtype, args.gate_up, args.d_hidden, args.result);
  Geometry geometry = Cell::geometry(args.rows, packing.packs);
  if (args.d_hidden) {
    return launch_packed<swiglu_kernel<true, true>, swiglu_kernel<false, true>>(geometry, queue, packing, args);
  }
  return launch_packed<swiglu_kernel<true, false>, swiglu_kernel<false, false>>(geometry, queue, packing, args);
}

}  // namespace moe_gate
