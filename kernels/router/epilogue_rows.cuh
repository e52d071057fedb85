// Which rows of a tile each thread of a CUTLASS epilogue holds, and how, read from its tiled copy and coordinates.
//
//   accumulator                       lanes to a row   rows to a thread
//   wgmma                             4                2, which are 8 apart
//   tensor memory, 64 rows, 16x256b   4                2, which are 8 apart
//   tensor memory, 128 rows, 32x32b   1                1
#pragma once

#include <cutlass/array.h>

#include <cute/tensor.hpp>

#include "common/row.cuh"

namespace moe_gate {

struct Place {
  int row, column;
};

// A value's place in the tile is its thread's origin plus an offset that is the same in every thread.
template <int Threads, int Values>
struct Places {
  Place origins[Threads], offsets[Values];

  // The first threads that start in one row.
  constexpr int lanes() const {
    int lanes = 1;
    while (lanes < Threads && origins[lanes].row == origins[0].row) ++lanes;
    return lanes;
  }

  constexpr int values_in_a_row() const {
    int values = 0;
    for (Place offset : offsets) values += offset.row == 0;
    return values;
  }

  // The distance between a thread's rows, and 1 if it has only one.
  constexpr int row_step() const {
    int step = INT_MAX;
    for (Place offset : offsets) step = offset.row > 0 ? least(step, offset.row) : step;
    return step == INT_MAX ? 1 : step;
  }

  // The consecutive columns that one lane holds.
  constexpr int run() const { return lanes() > 1 ? origins[1].column : values_in_a_row(); }

  // Each group of `Row::kLanes` threads starts in one row, a run apart, and each row of the tile has one such group.
  template <class Row, int TileRows>
  constexpr bool threads_follow() const {
    int holders[TileRows] = {}, step = row_step();
    for (int thread = 0; thread < Threads; ++thread) {
      int lane = thread % Row::kLanes, first = origins[thread - lane].row;
      if (origins[thread].row != first || origins[thread].column != lane * Row::kRun) return false;
      for (int r = 0; r < Values / Row::kValues; ++r) {
        if (first + r * step >= TileRows) return false;
        ++holders[first + r * step];
      }
    }
    for (int count : holders) {
      if (count != Row::kLanes) return false;
    }
    return true;
  }

  // Each offset is one of the first lane's columns in one of the thread's rows, and no two are the same.
  template <class Row>
  constexpr bool values_follow() const {
    bool taken[Values] = {};
    int step = row_step();
    for (Place offset : offsets) {
      int value = Row::value_of(offset.column), slot = offset.row / step * Row::kValues + value;
      if (offset.row % step || value >= Row::kValues || Row::first_column(value) != offset.column) return false;
      if (slot >= Values || taken[slot]) return false;
      taken[slot] = true;
    }
    return true;
  }

  // Each subtile along a row holds the next equal share of its values.
  template <class Row, int Subtiles>
  constexpr bool subtiles_follow() const {
    for (int i = Values / Subtiles; i < Values; ++i) {
      Place here = offsets[i], before = offsets[i - Values / Subtiles];
      int advance = Row::value_of(here.column) - Row::value_of(before.column);
      if (here.row != before.row || advance != Row::kValues / Subtiles) return false;
    }
    return true;
  }
};

// The arguments are those of a node's `get_consumer_store_callbacks`.
template <bool ReferenceSrc, class StoreArgs>
class EpilogueRows {
  using Copy = decltype(StoreArgs::tiled_copy);
  using Tile = decltype(cute::take<0, 2>(decltype(StoreArgs::tile_shape_mnk){}));
  using Offsets = decltype(std::declval<StoreArgs>().tCcD.layout());  // (value, m, n, epi_m, epi_n) -> (row, column)
  static_assert(cute::is_static_v<Tile> && cute::is_static_v<Offsets>, "registers are named at compile time");

 public:
  static constexpr int kTileRows = cute::size<0>(Tile{}), kTileColumns = cute::size<1>(Tile{});
  static constexpr int kThreads = typename Copy::TiledNumThr{};

 private:
  static constexpr int kValues = cute::size(Offsets{}), kSubtiles = cute::size<4>(Offsets{});  // along a row

  static MOE_HOST_DEVICE constexpr Place offset_of(int value) {
    auto offset = cute::ArithmeticTuple<int, int>{0, 0} + Offsets{}(value);
    return {cute::get<0>(offset), cute::get<1>(offset)};
  }

  static constexpr auto find_places() {
    // Row + kTileRows * column, as a function of (thread, value, rest).
    auto subtiles = cute::flat_divide(cute::make_layout(Tile{}), decltype(StoreArgs::epi_tile){});
    auto by_thread = cute::conditional_return<ReferenceSrc>(Copy::tidfrg_S(subtiles), Copy::tidfrg_D(subtiles));
    Places<kThreads, kValues> places{};
    for (int thread = 0; thread < kThreads; ++thread) {
      int index = cute::layout<0>(by_thread)(thread);
      places.origins[thread] = {index % kTileRows, index / kTileRows};
    }
    for (int value = 0; value < kValues; ++value) places.offsets[value] = offset_of(value);
    return places;
  }
  static constexpr auto kPlaces = find_places();

 public:
  using Row = RowLayout<kPlaces.lanes(), kPlaces.run(), kPlaces.values_in_a_row()>;
  static constexpr int kRows = kValues / Row::kValues, kRowStep = kPlaces.row_step();
  static_assert(Row::kColumns == kTileColumns, "a row lies within neighbouring lanes of one warp");
  static_assert(kPlaces.template threads_follow<Row, kTileRows>(), "the threads are not laid out as a RowLayout");
  static_assert(kPlaces.template values_follow<Row>(), "a thread's values are not laid out as a RowLayout");
  static_assert(kPlaces.template subtiles_follow<Row, kSubtiles>(), "the subtiles do not cut a row evenly");

  // Files a fragment under its rows and columns, so the order of the subtiles does not matter. Registers cannot be
  // indexed: an `epi_n` that is known only at run time selects among them, and a constant one only renames them.
  template <int Size>
  static MOE_DEVICE void place(float (&rows)[kRows][Row::kValues], cutlass::Array<float, Size> const& fragment,
                               int epi_v, int epi_m, int epi_n) {
    constexpr int kPerSubtile = cute::size(cute::take<0, 3>(Offsets{}));
    MOE_UNROLL
    for (int i = 0; i < Size; ++i) {
      Place at = offset_of(epi_m * kPerSubtile + epi_v * Size + i);
      MOE_UNROLL
      for (int n = 0; n < kSubtiles; ++n) {
        float& slot = rows[at.row / kRowStep][Row::value_of(at.column) + n * (Row::kValues / kSubtiles)];
        slot = n == epi_n ? fragment[i] : slot;
      }
    }
  }
};

}  // namespace moe_gate
