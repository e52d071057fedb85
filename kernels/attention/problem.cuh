// What a launch is given, and how a scheduler's tile becomes a piece of work.
//
// A tile's row is a sequence and a pack of query heads that share a key head. Its column is a run of positions.
// Row r of its queries is position r / pack of head r % pack, so even a single position can fill many rows.
#pragma once

#include "common/dynamic_scheduler.cuh"
#include "common/tma_4d.cuh"

namespace moe_gate::attention {

enum class Schedule : int { kSingleTile, kStatic, kLongestFirst, kRagged };

// [batch, length, heads, head_dim], with strides in elements.
struct HeadTensor {
  void const* data;
  int batch, length, heads, head_dim;
  int64_t batch_stride, position_stride, head_stride;

  operator Tensor4d() const {
    return {data, {head_dim, heads, length, batch}, {head_stride, position_stride, batch_stride}};
  }
};

// Packed sequences are a batch of one. Positions times heads are below 2^29, and a window of 2^30 hides nothing.
struct Arguments {
  HeadTensor q, k, v;
  void* out;           // as q, contiguous
  float* lse;          // [batch, heads, length]; may be null
  float* partial_out;  // [splits, ...] of each, where the keys are split
  float* partial_lse;
  int const* cu_seqlens_q;  // null unless packed
  int const* cu_seqlens_k;
  int const* seqused_k;  // may be null
  int sequences, causal, window;
  float scale;
  Schedule schedule;
  int pack, splits, section_rows, resident_ctas;

  MOE_HOST_DEVICE int head_dim() const { return q.head_dim; }
  MOE_HOST_DEVICE int heads() const { return q.heads; }
  MOE_HOST_DEVICE int length() const { return q.length; }
  MOE_HOST_DEVICE int64_t output_rows() const { return int64_t(q.batch) * length() * heads(); }
};

struct Params {
  CUtensorMap q, k, v;
  Arguments args;
  Divisor pack, group;  // query heads in a tile, and for each key head
  SectionedGrid dense;
  RaggedGrid ragged;  // its width, rows and splits describe dense tiles too
  float scale_log2;
};

// Position p of the tile sees keys from reach + p - window up to, but not including, min(reach + p, keys).
struct Work {
  int batch, head, key_head, split;
  int first_query, queries;  // no queries: the CTA has finished
  int first_key, keys;       // of the sequence
  int reach;
  int begin, end;              // blocks of keys
  int clear_begin, clear_end;  // those that need no mask
};

template <int BlockKeys>
MOE_DEVICE Work describe(Params const& params, Tile tile) {
  Arguments const& args = params.args;
  RaggedGrid const& grid = params.ragged;
  int sequence = tile.row / grid.rows, queries = args.length(), position = tile.column * grid.width.value;
  Work work{sequence, (tile.row - sequence * grid.rows.value) * params.pack.value};
  work.key_head = work.head / params.group;
  work.split = tile.split;
  work.first_query = position;
  work.keys = args.k.length;
  if (args.cu_seqlens_q) {
    // The first and last segments are the rows outside every sequence. They get no keys, and so zeros.
    Segments keys{args.cu_seqlens_k, grid.segments.cuts, work.keys};
    work.batch = 0;
    work.first_query += grid.segments.begin(sequence);
    queries = grid.segments.length(sequence);
    work.first_key = keys.begin(sequence);
    work.keys = sequence == 0 || sequence == keys.cuts ? 0 : keys.length(sequence);
    --sequence;
  }
  if (args.seqused_k && work.keys > 0) work.keys = least(work.keys, most(args.seqused_k[sequence], 0));
  work.queries = least(queries - position, grid.width.value);
  work.reach = args.causal ? position + work.keys - queries + 1 : work.keys;

  auto blocks_within = [](int keys) { return most(keys, 0) / BlockKeys; };
  auto blocks_over = [](int keys) { return (most(keys, 0) + BlockKeys - 1) / BlockKeys; };
  int last_reach = work.reach + work.queries - 1;
  int begin = blocks_within(work.reach - args.window), end = blocks_over(least(last_reach, work.keys));
  int share = (most(end - begin, 0) + grid.splits.value - 1) / grid.splits;
  work.begin = begin + tile.split * share;
  work.end = least(work.begin + share, end);
  work.clear_begin = most(blocks_over(last_reach - args.window), work.begin);
  work.clear_end = most(blocks_within(least(work.reach, work.keys)), work.begin);
  return work;
}

}  // namespace moe_gate::attention
