// The warpgroup that feeds either pass. Each CTA takes an equal share of a chunk's sorted slots, so a block that every
// query chooses is spread over many. A step is some consecutive rows of one block.
#pragma once

#include "attention/blocks/problem.cuh"
#include "common/async_copy.cuh"
#include "common/pipeline.cuh"

namespace moe_gate::attention::blocks {

struct Step {
  int first_row, rows;  // of the chunk; no rows: the CTA has finished
  int is_last;          // of its block
};

struct Block {
  int label;
  int goes_on;  // in the next share, which is the previous CTA's
};

// What the producer hands over, beside the operands. `Config` has kDtype, kHeadDim, kValueDim (the same), kBlockKeys,
// kBlockQueries (the rows of a step), kQueryStages, kKeyStages and kValueStages.
template <class Config>
struct Feed {
  Span spans[Config::kQueryStages][Config::kBlockQueries];  // zeros from a step's rows to a multiple of 64
  Step steps[Config::kQueryStages];
  Block blocks[Config::kKeyStages];
  Ring<Config::kQueryStages> q_ring;
  Ring<Config::kKeyStages> k_ring;
  Ring<Config::kValueStages> v_ring;

  // Racecheck wants each reader of the spans, the steps and the blocks to arrive itself.
  MOE_DEVICE void initialize(int math_threads) {
    for (int stage = 0; stage < Config::kQueryStages; ++stage) q_ring.initialize_stage(stage, math_threads, 128 + 1);
    k_ring.initialize(math_threads);
    v_ring.initialize(math_threads / 32);
    Barrier::publish();
  }
};

// The row of a step that a lane finds for its warp. Each warp copies 16 of every 64 rows.
struct GatheredRow {
  int index;  // in the step
  bool exists;
  Place query;
  int head;

  // Starts the copies of the warp's 16 rows, eight lanes to a line. Whatever does not exist becomes zeros.
  template <int Rows, int HeadDim>
  MOE_DEVICE void copy(HeadTensor const& tensor, Operand<Rows, HeadDim>& stage) const {
    int lane = threadIdx.x % 32, pack = lane % 8;
    int64_t own =
        query.batch * tensor.batch_stride + query.position * tensor.position_stride + head * tensor.head_stride;
    MOE_UNROLL
    for (int i = 0; i < 4; ++i) {
      int owner = 4 * i + lane / 8, row = index - lane % 16 + owner;
      int64_t start = __shfl_sync(kWholeWarp, exists ? own : -1, owner);
      uint16_t const* source = static_cast<uint16_t const*>(tensor.data) + start + 8 * pack;
      MOE_UNROLL
      for (int slab = 0; slab < stage.kSlabs; ++slab) {
        copy_pack(shared_address(stage.slabs[slab]) + row * kTileRowBytes + (pack ^ owner % 8) * 16,
                  source + slab * kTileDepth, start >= 0 && slab * kTileDepth + 8 * pack < tensor.head_dim);
      }
    }
  }

  // Starts the copy of the row's own word.
  template <class Word>
  MOE_DEVICE void copy(Word const* source, Word* stage) const {
    if (threadIdx.x % 32 < 16) copy_word(stage + index, source, exists);
  }
};

// The first slot from `first` to `last` whose label is not `label`, or else `otherwise`. All loads start together.
template <int MostSlots>
MOE_DEVICE int find_other_label(int const* labels, int first, int last, int label, int otherwise) {
  MOE_UNROLL
  for (int i = MostSlots / 32; i >= 0; --i) {
    int at = least(first + 32 * i + threadIdx.x % 32, last);
    otherwise = labels[at] == label ? otherwise : at;
  }
  return __reduce_min_sync(kWholeWarp, otherwise);
}

// Each warp walks the share for itself. `gather(row, stage)` starts the copies of whatever else the pass needs of a
// row.
template <class Config, class Arguments, class Storage, class Gather>
MOE_DEVICE void produce(Params<Arguments> const& params, Storage& storage, Gather gather) {
  constexpr int kRows = Config::kBlockQueries, kPasses = kRows / 64;
  Chunk const& chunk = params.chunk;
  Section const& section = chunk.section;
  int first_slot = chunk.first_query * section.top_k, group = chunk.group.value;
  int const* labels = section.labels + first_slot;
  int count = section.counts ? section.counts[chunk.number] : chunk.slots(), share = ceil_div(count, gridDim.x);
  int begin = least((gridDim.x - 1 - blockIdx.x) * share, count), end = least(begin + share, count);
  int next_label = end < count ? labels[end] : -1, own = threadIdx.x / 32 * 16 + threadIdx.x % 16;

  RuntimeCursor at;
  unsigned blocks = 0;
  Step step{begin * group, 0, true};
  for (; step.first_row < end * group; step.first_row += step.rows) {
    int slots[kPasses];
    MOE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      int sorted = first_slot + least((step.first_row + 64 * pass + own) / chunk.group, end - 1);
      slots[pass] = section.order ? int(section.order[sorted]) : sorted;
    }
    int first = step.first_row / chunk.group, last = least((step.first_row + kRows) / chunk.group, end - 1);
    int label = labels[first], left = find_other_label<kRows>(labels, first, last, label, end) * group - step.first_row;
    bool is_first = step.is_last;
    step.rows = least(left, kRows), step.is_last = left <= kRows;
    int block = label - chunk.number * (section.no_block() + 1);
    if (block == section.no_block()) continue;

    Place key = chunk.key(block);
    if (is_first && threadIdx.x == 0) {
      Cursor<Config::kKeyStages> k_at{blocks};
      Barrier& full = storage.k_ring.acquire(k_at);
      storage.blocks[k_at.stage()] = {block, label == next_label};
      storage.k[k_at.stage()].load(params.k, key.batch, key.position, key.key_head, full);
    }
    __syncwarp();
    Barrier& full = storage.q_ring.acquire(at);
    MOE_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (64 * pass >= step.rows) break;  // No warpgroup reads these rows.
      int index = 64 * pass + own, place = (step.first_row + index) / chunk.group;
      int in_group = step.first_row + index - place * group;
      Place query = chunk.query(slots[pass] / chunk.top_k);
      GatheredRow row{index, index < step.rows, query, chunk.head(query, in_group)};
      row.copy(section.q, storage.q[at.stage()]);
      row.copy(section.spans + slots[pass], storage.spans[at.stage()]);
      gather(row, at.stage());
      if (row.exists && in_group == 0 && threadIdx.x % 32 < 16) section.places[slots[pass]] = place;
    }
    arrive_after_copies(full);
    if (threadIdx.x == 0) {
      storage.steps[at.stage()] = step;
      full.arrive();
      Cursor<Config::kValueStages> v_at{blocks};  // The values' stage is the last to be free.
      if (is_first) {
        storage.v[v_at.stage()].load(params.v, key.batch, key.position, key.key_head, storage.v_ring.acquire(v_at));
      }
    }
    __syncwarp();
    at.advance(Config::kQueryStages);
    blocks += step.is_last;
  }

  Barrier& full = storage.q_ring.acquire(at);
  if (threadIdx.x == 0) storage.steps[at.stage()] = {}, full.arrive();
  asm volatile("cp.async.wait_all;" ::: "memory");
  full.arrive();
}

}  // namespace moe_gate::attention::blocks
