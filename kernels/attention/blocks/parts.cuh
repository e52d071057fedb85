// The slots' parts of the result or of the queries' gradient, in 16 bits, on their way from one kernel to the next.
//
// A row's columns lie as the accumulator holds them, so that they need no trip through shared memory: pack 4i + t has
// the four pairs of columns 32i + 8j + 2t.
#pragma once

#include "attention/blocks/producer.cuh"
#include "attention/mask.cuh"
#include "common/pack.cuh"

namespace moe_gate::attention::blocks {

// Writes one of the thread's two rows, times `factor`. The parts stream past the queries that L2 should keep.
template <class Config, int Values>
MOE_DEVICE void store_part(Section const& section, int row, int column, float const (&sums)[Values], int half,
                           float factor) {
  uint4* packs = static_cast<uint4*>(section.parts) + int64_t(row) * (Config::kHeadDim / 8) + column / 8;
  MOE_UNROLL
  for (int i = 0; i < Values / 16; ++i) {
    auto pair = [&](int j) {
      int first = 16 * i + 4 * j + 2 * half;
      return encode_pair<Config::kDtype>(sums[first] * factor, sums[first + 1] * factor);
    };
    __stcs(packs + 4 * i + threadIdx.x % 4, uint4{pair(0), pair(1), pair(2), pair(3)});
  }
}

// A thread of a merging kernel. It sums one pack of one head's parts, always in the order of the query's slots.
template <class Config>
class PartSum {
  static constexpr int kPacks = Config::kHeadDim / 8;
  using Values = Pack<Codec<Config::kDtype>, true>;

 public:
  static constexpr int kBatch = 8;  // slots whose loads are in flight together

  static Geometry geometry(Chunk const& chunk) { return Cell::geometry(chunk.queries * chunk.group.value, kPacks); }

  MOE_DEVICE explicit PartSum(Chunk const& chunk) : chunk_(chunk) {
    int row = blockIdx.x * (kRowThreads / kPacks) + threadIdx.x / kPacks, query = row / chunk.group;
    in_group_ = row - query * chunk.group.value, query_ = chunk.first_query + query;
  }

  MOE_DEVICE bool exists() const { return query_ < chunk_.first_query + chunk_.queries; }
  MOE_DEVICE int pack() const { return threadIdx.x % kPacks; }
  MOE_DEVICE Place query() const { return chunk_.query(query_); }
  MOE_DEVICE int head() const { return chunk_.head(query(), in_group_); }

  // For each batch, `weigh(rows, weights)` gets the parts' rows, negative where there is none. It may change their
  // weights from 1, and returns the factor of the sum so far.
  template <class Weigh>
  MOE_DEVICE void add_all(Weigh weigh) {
    Section const& section = chunk_.section;
    int const* places = section.places + query_ * section.top_k;
    for (int first = 0; first < section.top_k; first += kBatch) {
      int rows[kBatch];
      Values parts[kBatch] = {};
      float weights[kBatch];
      MOE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        rows[i] = (first + i < section.top_k ? places[first + i] : -1) * chunk_.group.value + in_group_;
        weights[i] = 1.f;
      }
      MOE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (rows[i] >= 0)
          parts[i].word = __ldcs(static_cast<uint4*>(section.parts) + int64_t(rows[i]) * kPacks + pack());
      }
      float rescale = weigh(rows, weights);
      MOE_UNROLL
      for (int j = 0; j < 8; ++j) {
        sums_[j] *= rescale;
        MOE_UNROLL
        for (int i = 0; i < kBatch; ++i) sums_[j] = __fmaf_rn(weights[i], parts[i][j], sums_[j]);
      }
    }
  }

  // Into a contiguous [batch, length, heads, head_dim].
  MOE_DEVICE void store(void* result, int head_dim, float factor) const {
    uint16_t* row = static_cast<uint16_t*>(result) + int64_t(chunk_.row(query(), in_group_)) * head_dim;
    MOE_UNROLL
    for (int j = 0; j < 4; ++j) {
      int column = pack() / 4 * 32 + 8 * j + pack() % 4 * 2;
      uint32_t pair = encode_pair<Config::kDtype>(sums_[2 * j] * factor, sums_[2 * j + 1] * factor);
      if (column < head_dim) *reinterpret_cast<uint32_t*>(row + column) = pair;
    }
  }

 private:
  Chunk const& chunk_;
  int query_, in_group_;
  float sums_[8] = {};
};

}  // namespace moe_gate::attention::blocks
