// Queries, keys and values as both passes see them: their tensors, their sequences, and their way to shared memory.
#pragma once

#include "common/dynamic_scheduler.cuh"
#include "common/tma_4d.cuh"
#include "common/wgmma_chain.cuh"

namespace moe_gate::attention {

// [batch, length, heads, head_dim], with strides in elements.
struct HeadTensor {
  void const* data;
  int batch, length, heads, head_dim;
  int64_t batch_stride, position_stride, head_stride;

  operator Tensor4d() const {
    return {data, {head_dim, heads, length, batch}, {head_stride, position_stride, batch_stride}};
  }
};

// Where one sequence lies. Packed sequences are a batch of one, and are numbered as `Segments` are: the first and the
// last are the rows outside every sequence, which use no keys.
struct Sequence {
  int batch;
  int first_query, queries;
  int first_key, key_rows, keys;  // `keys` of its rows are in use
  bool exists;

  template <class Arguments>
  MOE_DEVICE Sequence(Arguments const& args, int number) {
    bool packed = args.cu_seqlens_q;
    Segments of_q{args.cu_seqlens_q, args.sequences + 1, args.q.length};
    Segments of_k{args.cu_seqlens_k, args.sequences + 1, args.k.length};
    batch = packed ? 0 : number;
    first_query = packed ? of_q.begin(number) : 0;
    queries = packed ? of_q.length(number) : args.q.length;
    first_key = packed ? of_k.begin(number) : 0;
    key_rows = packed ? of_k.length(number) : args.k.length;
    exists = !packed || (number > 0 && number <= args.sequences);
    keys = exists ? key_rows : 0;
    if (args.seqused_k && exists) keys = least(keys, most(args.seqused_k[number - packed], 0));
  }
};

// The number of the packed sequence that holds `row`, as `Sequence` takes it.
MOE_DEVICE int find_sequence(int const* cu_seqlens, int sequences, int row) {
  int low = 0;
  for (int high = sequences + 1; low < high;) {
    int middle = (low + high) / 2;
    if (cu_seqlens[middle] <= row) low = middle + 1;
    else high = middle;
  }
  return low;
}

// An operand in shared memory: a slab of [Rows, kTileDepth] for every 64 elements of the head.
template <int Rows, int HeadDim>
struct Operand {
  static constexpr int kSlabs = HeadDim / kTileDepth, kSlabBytes = Rows * kTileRowBytes;
  char slabs[kSlabs][kSlabBytes];

  // By one thread. The map's tile has `rows` rows.
  MOE_DEVICE void load(CUtensorMap const& map, int batch, int position, int head, Barrier& full, int rows = Rows) {
    full.arrive_expecting(kSlabs * rows * kTileRowBytes);
    MOE_UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      load_tile(slabs[slab], map, {slab * kTileDepth, head, position, batch}, full);
    }
  }

  // By a warpgroup, which then calls `publish_zeros`. Rows from `used` on may be a cache's unused part or the next
  // sequence, and a zero probability does not hide a NaN.
  MOE_DEVICE void clear_from(int used) {
    MOE_NO_UNROLL
    for (int at = used * kTileRowBytes + threadIdx.x % 128 * 16; at < kSlabBytes; at += 128 * 16) {
      MOE_UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) *reinterpret_cast<uint4*>(slabs[slab] + at) = {};
    }
  }
};

template <class Stage>
MOE_DEVICE uint64_t stage_descriptor(Stage const* stages, int stage) {
  return advanced(tile_descriptor(stages), stage * int(sizeof(Stage)));
}

// Makes an accumulator the left operand of a chained product.
template <Dtype kDtype, int Pairs>
MOE_DEVICE void encode_pairs(float const (&values)[2 * Pairs], uint32_t (&pairs)[Pairs]) {
  MOE_UNROLL
  for (int i = 0; i < Pairs; ++i) pairs[i] = encode_pair<kDtype>(values[2 * i], values[2 * i + 1]);
}

// Every warpgroup writes the same zeros, and has a barrier of its own, so that none waits for another.
MOE_DEVICE void publish_zeros(int barrier) {
  fence_async_reads();
  asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
}

// A vote tells the compiler that the warp stays together, so that it keeps descriptors in uniform registers.
MOE_DEVICE bool agreed(bool condition) { return __any_sync(kWholeWarp, condition); }

}  // namespace moe_gate::attention
