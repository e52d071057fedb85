// What a launch of `route_blocks` is given, its shared memory, and how a scheduler's tile becomes a piece of work.
//
// Tiles are attention's: row r of a tile is position r / pack of head r % pack. A step takes 128 rows of keys.
#pragma once

#include "attention/operands.cuh"
#include "common/pipeline.cuh"
#include "common/priority.cuh"

namespace moe_gate::attention::route {

using Choice = Priority<30>;

constexpr int kTileRows = 256, kStepRows = 128, kStages = 4, kMathWarps = 8;

// Packed sequences are a batch of one.
struct Arguments {
  HeadTensor q, k;
  HeadTensor means;         // scratch of the mean pool, which stands in for `k`: see means.cuh
  int* blocks;              // [batch, length, heads, top_k], contiguous
  Choice* partial;          // [batch, length, heads, splits, top_k], where the keys are split
  int const* cu_seqlens_q;  // null unless packed
  int const* cu_seqlens_k;
  int const* seqused_k;  // may be null
  int sequences, top_k, local_blocks, block_size;
  int pack, splits, section_rows, resident_ctas;

  MOE_HOST_DEVICE int output_rows() const { return q.batch * q.length * q.heads; }
};

struct Params {
  CUtensorMap q, k;
  Arguments args;
  Divisor pack, group, block_size;
  SectionedGrid dense;
  RaggedGrid ragged;  // its width, rows and splits describe dense tiles too

  // The blocks that hold any of a sequence's first `keys`.
  MOE_DEVICE int blocks_over(int keys) const { return (most(keys, 0) + block_size.value - 1) / block_size; }
};

// Position p of the tile sees the first reach + p keys of its sequence.
struct Work {
  int batch, head, split;
  int first_query, queries;   // no queries: the CTA has finished
  int first_row, reach;       // the row is that of the sequence's first block, in the keys or in their means
  int begin, clear_end, end;  // steps; those before `clear_end` need no mask
};

// `Config` has kDtype, kHeadDim, kRoom (at least top_k), kMean, and kBlockRows: the rows that are pooled into a score.
template <class Config>
MOE_DEVICE Work describe(Params const& params, Tile tile) {
  constexpr int kStepBlocks = kStepRows / Config::kBlockRows;
  RaggedGrid const& grid = params.ragged;
  int number = tile.row / grid.rows, position = tile.column * grid.width.value;
  Sequence sequence(params.args, number);
  Work work{sequence.batch, (tile.row - number * grid.rows.value) * params.pack.value, tile.split};
  work.first_query = sequence.first_query + position;
  work.queries = least(sequence.queries - position, grid.width.value);
  work.first_row = Config::kMean ? sequence.first_key / params.block_size * Config::kBlockRows : sequence.first_key;
  work.reach = position + sequence.keys - sequence.queries + 1;

  // Local blocks are not scored. So unless there are none, a query sees the whole of every block that it scores.
  int scored = most(params.blocks_over(work.reach + work.queries - 1) - params.args.local_blocks, 0);
  int steps = ceil_div(scored, kStepBlocks), share = (steps + grid.splits.value - 1) / grid.splits;
  work.begin = tile.split * share;
  work.end = least(work.begin + share, steps);
  work.clear_end = params.args.local_blocks ? work.end : least(work.reach / kStepRows, work.end);
  return work;
}

template <class Config>
struct alignas(1024) Storage {
  using Queries = Operand<kTileRows, Config::kHeadDim>;
  using Keys = Operand<kStepRows, Config::kHeadDim>;

  Queries q;
  Keys k[kStages];
  Work work;  // comes and goes with the queries
  Ring<1> q_ring;
  Ring<kStages> k_ring;
};

}  // namespace moe_gate::attention::route
