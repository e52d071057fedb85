// Persistent schedulers for tiles of unequal cost: a CTA draws its next tile when it is ready for one.
// They have the interface of common/scheduler.cuh, but a whole warp must run them together.
#pragma once

#include "common/row.cuh"
#include "common/scheduler.cuh"

namespace moe_gate {

// Hands out the numbers after the CTAs' own, each once.
struct Tickets {
  struct Counters {
    unsigned drawn, retired;
  };
  Counters* counters;  // zero before and after a launch; if null, tiles go round robin instead

  MOE_HOST_DEVICE int after(int ticket, int ctas) const {
    if (!counters) return ticket + ctas;
#ifdef __CUDA_ARCH__
    return ctas + __shfl_sync(kWholeWarp, threadIdx.x % 32 == 0 ? atomicAdd(&counters->drawn, 1) : 0, 0);
#else
    return ctas + counters->drawn++;
#endif
  }

  // Once for each CTA, after its last draw.
  MOE_HOST_DEVICE void retire(int ctas) const {
    if (!counters) return;
#ifdef __CUDA_ARCH__
    __threadfence();
    if (threadIdx.x % 32 == 0 && atomicInc(&counters->retired, ctas - 1) == ctas - 1) atomicExch(&counters->drawn, 0);
#else
    if (++counters->retired == ctas) *counters = {};
#endif
  }
};

// A grid whose tiles cost more the higher their column. Rows go in sections, so that what a section's tiles share
// stays in L2, and a section's dearest tiles go first, so that the cheap ones fill the gaps at the end.
struct SectionedGrid {
  TileGrid tiles;
  Divisor section_rows, section_size;
  Divisor odd_rows;  // of the first section, which takes the remainder
  Tickets tickets;

  SectionedGrid() = default;
  SectionedGrid(TileGrid grid, int rows, Tickets tickets)
      : tiles(grid),
        section_rows(rows),
        section_size(rows * grid.columns.value),
        odd_rows((most(grid.rows, 1) - 1) % rows + 1),
        tickets(tickets) {}

  MOE_HOST_DEVICE Tile at(int index) const {
    int whole = index / tiles.splits, split = index - whole * tiles.splits.value;
    int last = tiles.columns.value - 1, later = whole - odd_rows.value * tiles.columns.value;
    if (later < 0) return {whole - whole / odd_rows * odd_rows.value, last - whole / odd_rows, split};
    int section = later / section_size, within = later - section * section_size.value, rank = within / section_rows;
    return {odd_rows.value + (section - rank) * section_rows.value + within, last - rank, split};
  }
};

class LongestFirstScheduler {
 public:
  static int ctas(SectionedGrid const& grid, int resident) { return least(grid.tiles.size(), resident); }

  MOE_HOST_DEVICE LongestFirstScheduler(SectionedGrid const& grid, int cta, int ctas)
      : grid_(grid), ticket_(cta), ctas_(ctas) {}
  MOE_HOST_DEVICE bool valid() const { return ticket_ < grid_.tiles.size(); }
  MOE_HOST_DEVICE Tile tile() const { return grid_.at(ticket_); }

  MOE_HOST_DEVICE void advance() {
    ticket_ = grid_.tickets.after(ticket_, ctas_);
    if (!valid()) grid_.tickets.retire(ctas_);
  }

 private:
  SectionedGrid const& grid_;
  int ticket_, ctas_;
};

// Cuts [0, total) at `cuts` places that only the device knows. That makes cuts + 1 segments, many of them empty.
struct Segments {
  int const* places;
  int cuts, total;

  // Clamped, so that no content of `places` leads outside the range.
  MOE_HOST_DEVICE int begin(int segment) const {
    return segment == 0 ? 0 : segment > cuts ? total : least(most(places[segment - 1], 0), total);
  }
  MOE_HOST_DEVICE int length(int segment) const { return most(begin(segment + 1) - begin(segment), 0); }
};

// Each segment has `rows` rows of tiles, and a column for every `width` of its length.
// A tile's row is segment * rows + its row in the segment.
struct RaggedGrid {
  Segments segments;
  Divisor width, rows, splits;
  Tickets tickets;

  MOE_HOST_DEVICE int columns(int segment) const { return (segments.length(segment) + width.value - 1) / width; }
};

// Segments go in order, and the highest columns of each go first.
template <bool kSkipsEmptyTail>
class BasicRaggedScheduler {
 public:
  static int ctas(RaggedGrid const& grid, int resident) {
    int64_t most_columns = grid.segments.total / grid.width + int64_t(grid.segments.cuts) + 1;
    int64_t most_tiles = most_columns * grid.rows.value * grid.splits.value;
    return most_tiles < resident ? int(most_tiles) : resident;
  }

  MOE_HOST_DEVICE BasicRaggedScheduler(RaggedGrid const& grid, int cta, int ctas)
      : grid_(grid), ticket_(cta), ctas_(ctas) {
    seek();
  }
  MOE_HOST_DEVICE bool valid() const { return segment_ <= grid_.segments.cuts; }

  MOE_HOST_DEVICE void advance() {
    ticket_ = grid_.tickets.after(ticket_, ctas_);
    seek();
  }

  MOE_HOST_DEVICE Tile tile() const {
    int whole = ticket_ / grid_.splits, rank = whole / grid_.rows;
    int column = grid_.columns(segment_) - 1 - (rank - before_);
    return {(segment_ - rank) * grid_.rows.value + whole, column, ticket_ - whole * grid_.splits.value};
  }

 private:
  // Tickets only grow, so the search goes on from the last tile's segment, 32 segments at a time.
  MOE_HOST_DEVICE void seek() {
    int rank = ticket_ / grid_.splits / grid_.rows;
    while (valid() && pass_segments_before(rank) == 32) {
      if constexpr (kSkipsEmptyTail) {
        Segments const& segments = grid_.segments;
        if (segments.begin(segment_) == segments.begin(segments.cuts)) segment_ = most(segment_, segments.cuts);
      }
    }
    if (!valid()) grid_.tickets.retire(ctas_);
  }

  // Passes those of the next 32 segments whose columns all come before the rank-th, and returns their number.
  MOE_HOST_DEVICE int pass_segments_before(int rank) {
    int passed = 0;
#ifdef __CUDA_ARCH__
    int own = grid_.columns(segment_ + threadIdx.x % 32), total;
    int end = before_ + RowLayout<32, 1, 1>::prefix_sum(own, total) + own;
    passed = __popc(__ballot_sync(kWholeWarp, end <= rank));
    before_ = __reduce_max_sync(kWholeWarp, end <= rank ? end : before_);
#else
    for (; passed < 32 && before_ + grid_.columns(segment_ + passed) <= rank; ++passed) {
      before_ += grid_.columns(segment_ + passed);
    }
#endif
    segment_ += passed;
    return passed;
  }

  RaggedGrid const& grid_;
  int ticket_, ctas_;
  int segment_ = 0, before_ = 0;  // the columns of all earlier segments
};

using RaggedScheduler = BasicRaggedScheduler<false>;

// For callers that cannot know the number of their segments, and so may end with thousands of empty ones.
using PaddedRaggedScheduler = BasicRaggedScheduler<true>;

}  // namespace moe_gate
