// Sorting the slots, and copying each token to its K rows. The rows of slots that are not kept become zero.
#pragma once

#include "common/pack.cuh"
#include "permute/sort.cuh"

namespace moe_gate {

struct DispatchArguments {
  SortArguments sort;
  void const* x;  // [tokens, width]
  void* rows;     // [row_count, width]
  int tokens, top_k;
  int row_count;  // tokens * K, or any fewer that hold the kept slots
  int width;      // in pairs of bytes: a copy needs no dtype
};

template <bool kWide>
using CopyWord = std::conditional_t<kWide, uint4, uint16_t>;

// A thread reads one pack of a token, and writes it K times.
template <bool kWide>
__global__ void __launch_bounds__(kRowThreads) gather_kernel(__grid_constant__ Packed<DispatchArguments> const args) {
  using Word = CopyWord<kWide>;
  constexpr int kBatch = 8;
  Cell cell(args.packs);
  wait_for_previous_kernel();
  if (cell.row >= args.tokens) return;
  Word word = static_cast<Word const*>(args.x)[cell.index];
  int end = args.sort.offsets[args.sort.experts - 1];
  int const* positions = args.sort.positions + cell.row * args.top_k;
  Word* column = static_cast<Word*>(args.rows) + cell.column;

  MOE_NO_UNROLL
  for (int first = 0; first < args.top_k; first += kBatch) {
    int rows[kBatch];
    MOE_UNROLL
    for (int i = 0; i < kBatch; ++i) rows[i] = positions[least(first + i, args.top_k - 1)];
    MOE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < args.top_k && rows[i] < args.row_count)
        column[int64_t(rows[i]) * args.packs] = rows[i] < end ? word : Word{};
    }
  }
}

constexpr int kFewSlots = 2 * kRowThreads;

// Sort and gather in one launch, for decoding. A CTA takes a token and looks at every slot: a slot's row is the
// number of slots with a lower key, where keys order by bucket and then by slot.
template <bool kWide>
__global__ void __launch_bounds__(kRowThreads)
    few_slots_kernel(__grid_constant__ Packed<DispatchArguments> const args) {
  using Word = CopyWord<kWide>;
  constexpr int kWarps = kRowThreads / 32;
  __shared__ int keys[kFewSlots], rows[kFewSlots];
  SortArguments const& sort = args.sort;
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first = blockIdx.x * args.top_k;
  wait_for_previous_kernel();

  int buckets[kFewSlots / kRowThreads];
  if (load_buckets(sort, threadIdx.x, kRowThreads, sort.slots, buckets)) report_stray_id();
  MOE_UNROLL
  for (int i = 0; i < kFewSlots / kRowThreads; ++i) {
    int slot = threadIdx.x + i * kRowThreads;
    keys[slot] = buckets[i] * kFewSlots + slot;
  }
  __syncthreads();

  auto count_below = [&](int key) {
    int count = 0;
    for (int slot = lane; slot < sort.slots; slot += 32) count += keys[slot] < key;
    return __reduce_add_sync(kWholeWarp, count);
  };
  for (int k = warp; k < args.top_k; k += kWarps) {
    int row = count_below(keys[first + k]);
    if (lane == 0) sort.positions[first + k] = rows[k] = row;
  }
  __syncthreads();

  for (int column = threadIdx.x; column < args.packs; column += kRowThreads) {
    Word word = static_cast<Word const*>(args.x)[int64_t(blockIdx.x) * args.packs + column];
    for (int k = 0; k < args.top_k; ++k) {
      bool kept = keys[first + k] < sort.experts * kFewSlots;
      if (rows[k] >= args.row_count) continue;
      static_cast<Word*>(args.rows)[int64_t(rows[k]) * args.packs + column] = kept ? word : Word{};
    }
  }
  for (int expert = blockIdx.x * kWarps + warp; expert < sort.experts; expert += args.tokens * kWarps) {
    int end = count_below((expert + 1) * kFewSlots);
    if (lane == 0) sort.offsets[expert] = end;
  }
}

inline cudaError_t launch_dispatch(Queue queue, DispatchArguments const& args) {
  Packing packing(args.width, Dtype::kFloat16, args.x, args.rows);
  if (args.sort.slots <= kFewSlots) {
    Geometry geometry{dim3(args.tokens), kRowThreads};
    return launch_packed<few_slots_kernel<true>, few_slots_kernel<false>>(geometry, queue, packing, args);
  }
  MOE_TRY(launch_sort(queue, args.sort));
  Geometry geometry = Cell::geometry(args.tokens, packing.packs);
  return launch_packed<gather_kernel<true>, gather_kernel<false>>(geometry, queue, packing, args);
}

}  // namespace moe_gate
