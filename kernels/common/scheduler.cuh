// Tile schedulers: which CTA works on which tile. They share one interface, and compile for the host too:
//
//   launch Scheduler::ctas(grid, resident) CTAs, and in each
//   for (Scheduler work(grid, blockIdx.x, gridDim.x); work.valid(); work.advance()) use(work.tile());
#pragma once

#include "common/math.cuh"

namespace moe_gate {

// The schedule of a persistent kernel: how many of its CTAs, in whole clusters, the card holds at once.
struct Residency {
  int ctas;
};

// `split` is a slice of the dimension that is summed over.
struct Tile {
  int row, column, split;
};

// Splits run fastest and rows slowest, so that tiles which read a row's operands run together and share them in L2.
struct TileGrid {
  int rows;
  Divisor columns, splits;

  MOE_HOST_DEVICE int size() const { return rows * columns.value * splits.value; }

  MOE_HOST_DEVICE Tile at(int index) const {
    int whole = index / splits, row = whole / columns;
    return {row, whole - row * columns.value, index - whole * splits.value};
  }
};

// One tile per CTA: the hardware balances the load.
class SingleTileScheduler {
 public:
  static int ctas(TileGrid grid, int /*resident*/) { return grid.size(); }

  MOE_HOST_DEVICE SingleTileScheduler(TileGrid grid, int cta, int /*ctas*/) : tile_(grid.at(cta)) {}
  MOE_HOST_DEVICE bool valid() const { return valid_; }
  MOE_HOST_DEVICE void advance() { valid_ = false; }
  MOE_HOST_DEVICE Tile tile() const { return tile_; }

 private:
  Tile tile_;
  bool valid_ = true;
};

// As many CTAs as stay resident, each taking every ctas-th tile, so that a CTA's set-up is paid once.
class StaticPersistentScheduler {
 public:
  static int ctas(TileGrid grid, int resident) { return least(grid.size(), resident); }

  MOE_HOST_DEVICE StaticPersistentScheduler(TileGrid grid, int cta, int ctas) : grid_(grid), index_(cta), step_(ctas) {}
  MOE_HOST_DEVICE bool valid() const { return index_ < grid_.size(); }
  MOE_HOST_DEVICE void advance() { index_ += step_; }
  MOE_HOST_DEVICE Tile tile() const { return grid_.at(index_); }

 private:
  TileGrid grid_;
  int index_, step_;
};

}  // namespace moe_gate
