// Between the rows of experts that make attention heads and the order that attention takes them in, with the rotary
// embedding on the way. Each direction is the other's transpose, and so its gradient.
//
//   rows    [tokens * K, heads, head_dim], sorted by expert
//   heads   [tokens, heads, K, head_dim]: the K queries that read one key head lie side by side
#pragma once

#include "common/pack.cuh"

namespace moe_gate {

struct HeadsArguments {
  void const* source;
  void* result;
  int const* positions;  // [tokens, K], or null if row t is token t's only one
  int const* end;        // the last offset: a slot at or past it is not read, and gives zeros
  void const* cos;       // [table_rows, head_dim], repeated down the tokens; both may be null
  void const* sin;
  int64_t row_stride;
  int tokens, top_k, heads, head_dim, table_rows;
  int to_rows;
  Dtype dtype;
};

// A thread takes a pack from each half of one head of a token, in all of its slots.
template <bool kWide>
__global__ void __launch_bounds__(kRowThreads) heads_kernel(__grid_constant__ Packed<HeadsArguments> const args) {
  int half = args.packs;
  Cell cell(args.heads * half);
  int head = cell.column / half, pack = cell.column - head * half;
  wait_for_previous_kernel();
  if (cell.row >= args.tokens) return;

  with_codec(args.dtype, [&](auto codec) {
    using Values = Pack<decltype(codec), kWide>;
    bool rotary = args.cos;
    int64_t in_table = int64_t(int(cell.row) % args.table_rows) * 2 * half + pack;
    Values cos[2], sin[2];
    MOE_UNROLL
    for (int h = 0; h < 2; ++h) {
      cos[h] = Values::load(args.cos, in_table + h * half, rotary);
      sin[h] = Values::load(args.sin, in_table + (h ^ args.to_rows) * half, rotary);
    }
    MOE_NO_UNROLL
    for (int k = 0; k < args.top_k; ++k) {
      int64_t row = args.positions ? args.positions[cell.row * args.top_k + k] : cell.row;
      bool kept = !args.positions || row < *args.end;
      int64_t in_rows = row * (args.row_stride / Values::kSize) + head * 2 * half + pack;
      int64_t in_heads = ((cell.row * args.heads + head) * args.top_k + k) * 2 * half + pack;
      int64_t from = args.to_rows ? in_heads : in_rows, to = args.to_rows ? in_rows : in_heads;
      Values x[2] = {Values::load(args.source, from, kept), Values::load(args.source, from + half, kept)};
      MOE_UNROLL
      for (int h = 0; h < 2; ++h) {
        float sign = h == args.to_rows ? -1.f : 1.f;
        Values::store(args.result, to + h * half, [&](int i) {
          return rotary && kept ? fmaf(x[h][i], cos[h][i], sign * x[1 - h][i] * sin[h][i]) : x[h][i];
        });
      }
    }
  });
}

inline cudaError_t launch_heads(Queue queue, HeadsArguments const& args) {
  auto* second_row = static_cast<char const*>(args.source) + args.row_stride * (args.dtype == Dtype::kFloat32 ? 4 : 2);
  Packing packing(args.head_dim / 2, args.dtype, args.source, second_row, args.result, args.cos, args.sin);
  Geometry geometry = Cell::geometry(args.tokens, args.heads * packing.packs);
  return launch_packed<heads_kernel<true>, heads_kernel<false>>(geometry, queue, packing, args);
}

}  // namespace moe_gate
