// What a backward launch is given, and how a scheduler's tile becomes a piece of work.
//
// A tile's row is a sequence and a pack of query heads that share a key head. Its column is a block of keys. The tile
// meets every block of queries that sees those keys, last block first, in each head of the pack: each meeting is a
// step.
#pragma once

#include "attention/operands.cuh"

namespace moe_gate::attention::backward {

// The limits are the forward kernel's. The last four arrays are scratch memory, and need no contents.
struct Arguments {
  HeadTensor q, k, v, out, d_out;
  float const* lse;    // [batch, heads, length]
  float const* d_lse;  // may be null
  void* d_q;           // as q, contiguous
  void* d_k;           // [batch, keys, heads / pack, head_dim], contiguous
  void* d_v;
  int const* cu_seqlens_q;  // null unless packed
  int const* cu_seqlens_k;
  int const* seqused_k;  // may be null
  float* lse_log2;       // as lse
  float* delta;          // as lse: a row's sum of d_out * out, less its d_lse
  float* d_q_sums;       // see `SumsLayout`
  unsigned* counters;    // the scheduler's, and then the semaphores of a deterministic launch
  int64_t counter_count;
  int sequences, causal, window;
  float scale;
  int deterministic, pack, section_rows, resident_ctas;
};

struct Params {
  CUtensorMap q, k, v, d_out;
  Arguments args;
  Divisor pack, group;  // query heads in a tile, and for each key head
  SectionedGrid dense;
  RaggedGrid ragged;  // its rows describe dense tiles too
  float scale_log2;
};

// The queries' gradient is summed in float32, as [batch, heads, slabs, length, 64], so that any run of positions is one
// copy. Columns 8c to 8c + 7 of position p lie in place c ^ p % 4, which frees their way out of bank conflicts.
struct SumsLayout {
  static constexpr int kRowBytes = kTileDepth * sizeof(float);

  static MOE_DEVICE int64_t row(HeadTensor const& q, int slabs, int batch, int head, int slab, int position) {
    return ((int64_t(batch) * q.heads + head) * slabs + slab) * q.length + position;
  }
  static MOE_DEVICE int column(int position, int chunk) { return (chunk ^ position % 4) * 8; }
};

// Key r of the tile, if r < keys, is seen by the queries from diagonal + r up to, but not including, that + window.
struct Work {
  int sequence, batch, head, key_head;
  int key_block, first_key;
  int key_rows, keys;        // of the tile; no rows: the CTA has finished
  int first_query, queries;  // of the sequence
  int diagonal;
  int begin, end;              // blocks of queries
  int clear_begin, clear_end;  // those that need no mask
};

template <class Config>
MOE_DEVICE Work describe(Params const& params, Tile tile) {
  constexpr int kKeys = Config::kBlockKeys, kQueries = Config::kBlockQueries;
  Arguments const& args = params.args;
  int number = tile.row / params.ragged.rows;
  Sequence sequence(args, number);
  Work work{number, sequence.batch, (tile.row - number * params.ragged.rows.value) * args.pack};
  work.key_head = work.head / params.group;
  // The schedulers start with the highest column, and the first keys have the most queries.
  work.key_block = (sequence.key_rows - 1) / kKeys - tile.column;
  int position = work.key_block * kKeys;
  work.first_key = sequence.first_key + position;
  work.key_rows = least(sequence.key_rows - position, kKeys);
  work.keys = least(sequence.keys - position, kKeys);
  // Causal queries before the first key see none, and are left out.
  work.queries = args.causal ? least(sequence.queries, sequence.keys) : sequence.queries;
  work.first_query = sequence.first_query + sequence.queries - work.queries;
  work.diagonal = position - sequence.keys + (args.causal ? work.queries : 0);

  auto blocks_within = [](int queries) { return most(queries, 0) / kQueries; };
  auto blocks_over = [](int queries) { return (most(queries, 0) + kQueries - 1) / kQueries; };
  int last_diagonal = work.diagonal + work.keys - 1;
  work.begin = blocks_within(work.diagonal);
  work.end = work.keys > 0 ? blocks_over(least(last_diagonal + args.window, work.queries)) : 0;
  work.clear_begin = blocks_over(last_diagonal);
  work.clear_end = work.keys == kKeys ? blocks_within(work.diagonal + args.window) : 0;
  return work;
}

}  // namespace moe_gate::attention::backward
