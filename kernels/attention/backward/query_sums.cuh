// Adding each step's gradient of the queries to the sums in global memory, by one thread for each warpgroup.
//
// The order of these additions is all that varies between runs. A deterministic launch gives each piece of the sums a
// semaphore that counts them, and a tile waits there for all earlier blocks of its keys. Those were drawn before it and
// take the queries in the same order, so it seldom waits long.
#pragma once

#include "attention/backward/storage.cuh"

namespace moe_gate::attention::backward {

class Semaphore {
 public:
  // A sequence's blocks start at its own first query, so each sequence gets a spare one.
  template <class Config>
  static MOE_DEVICE Semaphore of(Arguments const& args, Work const& work, int head, int block, int piece) {
    int blocks = args.q.length / Config::kBlockQueries + (args.cu_seqlens_q ? args.sequences + 2 : 1);
    int first = work.first_query / Config::kBlockQueries + (args.cu_seqlens_q ? work.sequence : 0);
    int64_t index = (int64_t(work.batch * args.q.heads + head) * blocks + first + block) * Storage<Config>::kPieces;
    return Semaphore(args.counters + sizeof(Tickets::Counters) / sizeof(unsigned) + index + piece);
  }

  // Sequences that overlap may share a semaphore. That only raises its count, so they cannot hang.
  MOE_DEVICE void wait_for(unsigned additions) const {
    for (unsigned count = 0; count < additions;) {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(count_) : "memory");
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  // Counts this thread's last addition, once it has reached memory.
  MOE_DEVICE void signal() const {
    asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(count_) : "memory");
  }

 private:
  MOE_DEVICE explicit Semaphore(unsigned* count) : count_(count) {}
  unsigned* count_;
};

// How many of the sequence's earlier blocks of keys this block of queries sees.
template <class Config>
MOE_DEVICE int earlier_tiles(Arguments const& args, Work const& work, int block) {
  int last_query = work.diagonal + Config::kBlockKeys - 1 + args.window - 1;
  return least(work.key_block, (last_query - block * Config::kBlockQueries) / Config::kBlockKeys);
}

// Returns once the source has been read.
MOE_DEVICE void add_to_global(float* target, void const* source, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::"l"(target),
      "r"(shared_address(source)), "r"(bytes)
      : "memory");
}

template <class Config>
MOE_DEVICE void add_query_gradients(Params const& params, Storage<Config>& storage, int warpgroup) {
  using Sizes = Storage<Config>;
  Arguments const& args = params.args;
  Ring<1>& ring = storage.d_q_ring[warpgroup];
  Cursor<1> at;
  for (Cursor<2> work_at;; work_at.advance()) {
    storage.work_ring.wait(work_at);
    Work const& work = storage.work[work_at.stage()];
    if (work.key_rows == 0) break;
    MOE_NO_UNROLL
    for (int block = work.end - 1; block >= work.begin; --block) {
      MOE_NO_UNROLL
      for (int head = work.head; head < work.head + args.pack; ++head) {
        MOE_NO_UNROLL
        for (int piece = warpgroup; piece < Sizes::kPieces; piece += kWarpgroups, at.advance()) {
          int query = block * Config::kBlockQueries + Sizes::first_row_of(piece),
              rows = least(work.queries - query, 64);
          int64_t row = SumsLayout::row(args.q, Sizes::Queries::kSlabs, work.batch, head, Sizes::slab_of(piece),
                                        work.first_query + query);
          Semaphore semaphore = Semaphore::of<Config>(args, work, head, block, piece);
          if (args.deterministic) semaphore.wait_for(earlier_tiles<Config>(args, work, block));
          ring.wait(at);
          if (rows > 0) {
            add_to_global(args.d_q_sums + row * kTileDepth, storage.d_q[warpgroup], rows * SumsLayout::kRowBytes);
          }
          ring.empty[0].arrive();
          if (args.deterministic) semaphore.signal();
        }
      }
    }
    storage.work_ring.empty[work_at.stage()].arrive();
  }
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

}  // namespace moe_gate::attention::backward
