// What a launch is given, and how a scheduler's tile becomes a piece of work.
//
// A tile's row is a sequence and a pack of query heads that share a key head. Its column is a run of positions.
// Row r of its queries is position r / pack of head r % pack, so even a single position can fill many rows.
#pragma once

#include "attention/operands.cuh"

namespace moe_gate::attention {

enum class Schedule : int { kSingleTile, kStatic, kLongestFirst, kRagged };

// Packed sequences are a batch of one. Positions times heads are below 2^29, and a window of 2^30 hides nothing.
struct Arguments {
  HeadTensor q, k, v;
  void* out;           // [batch, length, heads, value_dim], contiguous
  float* lse;          // [batch, heads, length]; may be null
  float* partial_out;  // [splits, ...] of each, where the keys are split
  float* partial_lse;
  int const* cu_seqlens_q;  // null unless packed
  int const* cu_seqlens_k;
  int const* seqused_k;  // may be null
  float const* sinks;    // [heads]; may be null
  int sequences, causal, window;
  float scale;
  Schedule schedule;
  int pack, splits, section_rows, resident_ctas;

  MOE_HOST_DEVICE int value_dim() const { return v.head_dim; }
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
  int reach, has_sink;
  int begin, end;              // blocks of keys
  int clear_begin, clear_end;  // those that need no mask
};

template <int BlockKeys>
MOE_DEVICE Work describe(Params const& params, Tile tile) {
  Arguments const& args = params.args;
  RaggedGrid const& grid = params.ragged;
  int number = tile.row / grid.rows, position = tile.column * grid.width.value;
  Sequence sequence(args, number);
  Work work{sequence.batch, (tile.row - number * grid.rows.value) * params.pack.value};
  work.key_head = work.head / params.group;
  work.split = tile.split;
  work.first_query = sequence.first_query + position;
  work.queries = least(sequence.queries - position, grid.width.value);
  work.first_key = sequence.first_key;
  work.keys = sequence.keys;
  work.reach = args.causal ? position + work.keys - sequence.queries + 1 : work.keys;
  work.has_sink = args.sinks && sequence.exists && tile.split == 0;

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
