// One warpgroup's 128 queries against each step's keys: two products, their pooling, and a running top K.
//
// The four lanes of a quad share four rows of the products. Pooling leaves each lane the scores of one of those rows,
// so every thread keeps the list of one query. One warpgroup selects while the other multiplies.
#pragma once

#include "attention/mask.cuh"
#include "attention/route/means.cuh"
#include "common/sorted_keys.cuh"
#include "common/wgmma_chain.cuh"

namespace moe_gate::attention::route {

template <class Config>
class Mainloop {
  using Sizes = Storage<Config>;
  using Product = float[kStepRows / 2];
  using List = Keys<Config::kRoom, Choice>;
  static constexpr int kStepBlocks = kStepRows / Config::kBlockRows;

 public:
  MOE_DEVICE Mainloop(Params const& params, Sizes& storage, int warpgroup)
      : params_(params), storage_(storage), warpgroup_(warpgroup) {}

  MOE_DEVICE void run() {
    for (Cursor<1> q_at;; q_at.advance()) {
      storage_.q_ring.wait(q_at);
      Work const work = storage_.work;
      if (agreed(work.queries == 0)) return;

      int seen = params_.blocks_over(work.reach + position(lane()));
      int scored = most(seen - params_.args.local_blocks, 0);
      List list;
      MOE_UNROLL
      for (int i = 0; i < Config::kRoom; ++i)
        list.at[i] = Choice::forced(scored + i, work.split == 0 && scored + i < seen);

      int step = work.begin;
      // A warpgroup without queries, as in decoding, leaves the tensor cores to the other.
      for (; agreed(step < work.end && 128 * warpgroup_ >= work.queries * params_.args.pack); ++step) {
        storage_.k_ring.wait(k_at_);
        __syncwarp();
        release_keys();
      }
      MOE_NO_UNROLL
      for (; agreed(step < work.clear_end); ++step) score<false>(work, step, scored, list);
      MOE_NO_UNROLL
      for (; !Config::kMean && agreed(step < work.end); ++step) score<true>(work, step, scored, list);
      storage_.q_ring.template release<1>(q_at);
      store(work, list);
    }
  }

 private:
  // Offers `list` those of the step's blocks that are among the query's first `scored`.
  template <bool Masked>
  MOE_DEVICE void score(Work const& work, int step, int scored, List& list) {
    Product products[2];
    multiply(products);
    MOE_UNROLL
    for (int i = 0; Masked && i < 4; ++i)
      mask_row(products[i / 2], i % 2, 0, work.reach + position(i) - step * kStepRows);
    Keys<kStepBlocks, Choice> offered;
    MOE_UNROLL
    for (int block = 0; block < kStepBlocks; ++block) {
      float first = exchange(pool(products[0], 0, block), pool(products[0], 1, block), 1);
      float second = exchange(pool(products[1], 0, block), pool(products[1], 1, block), 1);
      int id = step * kStepBlocks + block;
      offered.at[block] = Choice::of(exchange(first, second, 2), id, id < scored);
    }
    list = merged(list, best_of<Config::kRoom>(offered)).template slice<Config::kRoom>();
  }

  MOE_DEVICE void multiply(Product (&products)[2]) {
    uint64_t k = advanced(tile_descriptor(storage_.k), k_at_.stage() * int(sizeof(storage_.k[0])));
    storage_.k_ring.wait(k_at_);
    MOE_UNROLL
    for (int i = 0; i < 2; ++i) {
      uint64_t q = advanced(tile_descriptor(&storage_.q), (2 * warpgroup_ + i) * 64 * kTileRowBytes);
      start_product<Config::kDtype, Sizes::Keys::kSlabs>(q, Sizes::Queries::kSlabBytes, k, Sizes::Keys::kSlabBytes,
                                                         products[i]);
    }
    wgmma_wait<0>();
    pin(products[0]), pin(products[1]);
    release_keys();
  }

  MOE_DEVICE void release_keys() {
    storage_.k_ring.release(k_at_);
    k_at_.advance();
  }

  static MOE_DEVICE float join(float a, float b) { return Config::kMean ? a + b : max_nan(a, b); }

  // Of this lane's part of one row and one block.
  static MOE_DEVICE float pool(Product const& product, int half, int block) {
    constexpr int kValues = Config::kBlockRows / 4;
    float pooled = product[value_in_accumulator(half, block * kValues)];
    MOE_UNROLL
    for (int i = 1; i < kValues; ++i) pooled = join(pooled, product[value_in_accumulator(half, block * kValues + i)]);
    return Config::kMean && lane() == 1 ? pooled * (1 / kSmallTermScale<Config::kDtype>) : pooled;
  }

  // Of two lanes that are `distance` apart, the first gets both lanes' `a` joined, and the second their `b`.
  static MOE_DEVICE float exchange(float a, float b, int distance) {
    bool is_second = lane() & distance;
    return join(is_second ? b : a, __shfl_xor_sync(kWholeWarp, is_second ? a : b, distance));
  }

  MOE_DEVICE void store(Work const& work, List const& list) const {
    Arguments const& args = params_.args;
    int query = position(lane()), head = work.head + row(lane()) - query * args.pack;
    if (query >= work.queries) return;
    int64_t output_row = (work.batch * args.q.length + work.first_query + query) * args.q.heads + head;
    int64_t first = (output_row * args.splits + work.split) * args.top_k;
    MOE_UNROLL
    for (int i = 0; i < Config::kRoom; ++i) {
      if (i < args.top_k && args.splits > 1) args.partial[first + i] = list.at[i];
      if (i < args.top_k && args.splits == 1) args.blocks[first + i] = list.at[i].id();
    }
  }

  // The lane in its quad, and the tile's row and position of each of the quad's four rows.
  static MOE_DEVICE int lane() { return threadIdx.x % 4; }
  MOE_DEVICE int row(int i) const {
    return 128 * warpgroup_ + 64 * (i / 2) + threadIdx.x / 32 % 4 * 16 + 8 * (i % 2) + threadIdx.x % 32 / 4;
  }
  MOE_DEVICE int position(int i) const { return row(i) / params_.pack; }

  Params const& params_;
  Sizes& storage_;
  int warpgroup_;
  Cursor<kStages> k_at_;
};

}  // namespace moe_gate::attention::route
