// Runs the schedulers on the host, CTAs advancing in a random order, and lists the tiles as they are taken.
#include <random>
#include <vector>

#include "common/dynamic_scheduler.cuh"
#include "common/launch.cuh"

using namespace moe_gate;

template <class Scheduler, class Grid>
int visit(Grid const& grid, int resident, Tile* tiles, int room) {
  int ctas = Scheduler::ctas(grid, resident), count = 0;
  std::vector<Scheduler> all;
  std::vector<int> busy;
  auto take = [&](int cta) {
    if (!all[cta].valid() || count == room) return;
    tiles[count++] = all[cta].tile();
    busy.push_back(cta);
  };
  for (int cta = 0; cta < ctas; ++cta) all.emplace_back(grid, cta, ctas), take(cta);
  for (std::mt19937 random; !busy.empty();) {
    std::swap(busy[random() % busy.size()], busy.back());
    int cta = busy.back();
    busy.pop_back();
    all[cta].advance();
    take(cta);
  }
  return count;
}

// Schedulers are numbered as in SCHEDULERS, and then the padded ragged one. For those two, `columns` is the total
// length, cut into tiles of 128.
MOE_EXPORT int run(int scheduler, int rows, int columns, int splits, int section_rows, int resident, int const* places,
                   int cuts, Tickets::Counters* counters, Tile* tiles, int room) {
  if (scheduler >= 3) {
    RaggedGrid ragged{{places, cuts, columns}, 128, rows, splits, {counters}};
    return (scheduler == 3 ? visit<RaggedScheduler, RaggedGrid>
                           : visit<PaddedRaggedScheduler, RaggedGrid>)(ragged, resident, tiles, room);
  }
  TileGrid grid{rows, columns, splits};
  if (scheduler == 0) return visit<SingleTileScheduler>(grid, resident, tiles, room);
  if (scheduler == 1) return visit<StaticPersistentScheduler>(grid, resident, tiles, room);
  return visit<LongestFirstScheduler>(SectionedGrid(grid, section_rows, {counters}), resident, tiles, room);
}
