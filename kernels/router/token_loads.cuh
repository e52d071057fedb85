// How the kernels for larger batches load their tokens, so that as many as possible come from L2.
//
// The kernel before us, a norm, has just written the tokens, and L2 holds the last that it wrote. A batch that does not
// fit would push those out before it reached them. So tiles are taken from the batch's end, and the lines of such a
// batch are marked as the first to be evicted.
#pragma once

#include "common/tma.cuh"

namespace moe_gate {

// A tile of `size` tokens. Those from `end` on belong to other tiles, or do not exist.
struct TokenTile {
  int first, end;

  static MOE_DEVICE TokenTile from_end(int index, int size, int tokens) {
    int end = tokens - index * size;
    return {most(0, end - size), end};
  }
};

// The values of createpolicy.fractional.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12F0000000000000 };

// Whether a batch is larger than what L2 keeps of it. Both halves of the cache may hold a line.
MOE_HOST_DEVICE bool outgrows_cache(int tokens, int hidden) { return int64_t(2) * tokens * hidden > 20 << 20; }

// Each line is loaded by `readers` CTAs. With more than three, it would often be gone before the last has read it.
MOE_HOST_DEVICE Eviction token_eviction(int tokens, int hidden, int readers = 1) {
  return outgrows_cache(tokens, hidden) && readers <= 3 ? Eviction::kFirst : Eviction::kNormal;
}

// `load_tile`, with a policy. It writes the same place in each CTA of the cluster whose bit is in `ctas`, if any is.
template <class AnyBarrier>
MOE_DEVICE void load_tile(void* tile, void const* map, int row, int column, AnyBarrier& barrier, Eviction eviction,
                          uint16_t ctas = 0) {
#define MOE_LOAD_TILE(multicast, mask)                                                                            \
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" multicast            \
               ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], " mask "%6;" ::"r"(shared_address(tile)),             \
               "l"(map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "h"(ctas), "l"(uint64_t(eviction)) \
               : "memory")
  if (ctas) MOE_LOAD_TILE(".multicast::cluster", "%5, ");
  else MOE_LOAD_TILE("", "");
#undef MOE_LOAD_TILE
}

}  // namespace moe_gate
