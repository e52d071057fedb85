// The warpgroups that multiply. Each has an equal share of a tile's blocks, leaves its product in shared memory for the
// epilogue's warps, and goes straight on to the next tile. Where there are two parts, their warpgroups take turns with
// the staging, so one runs a little ahead, and keeps the tensor cores busy while the other stages.
//
// A sum runs in one order whatever the tile's shape, so a row gets the same bits in any batch.
#pragma once

#include "experts/stages.cuh"

namespace moe_gate::experts {

template <bool kTransposed>
MOE_DEVICE void store_matrices(uint32_t line, uint4 pairs) {
#define MOE_STORE_MATRICES(order)                                                                                     \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" order ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(line), "r"(pairs.x), \
               "r"(pairs.y), "r"(pairs.z), "r"(pairs.w)                                                               \
               : "memory")
  if constexpr (kTransposed) MOE_STORE_MATRICES(".trans");
  else MOE_STORE_MATRICES("");
#undef MOE_STORE_MATRICES
}

MOE_DEVICE void store_two_transposed(uint32_t line, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(line), "r"(first), "r"(second)
               : "memory");
}

template <class Format, Form kForm>
class Consumer {
 public:
  MOE_DEVICE Consumer(Params const& params, Storage& storage, int warpgroup)
      : params_(params),
        storage_(storage),
        mainloop_(params, storage, warpgroup),
        warpgroup_(warpgroup),
        staged_{unsigned(warpgroup * kOwn / 2 % kParts<kForm>)} {}

  MOE_DEVICE void run(Work const& work) {
    int rows = __shfl_sync(kWholeWarp, work.rows, 0);
    if constexpr (kForm == Form::kWeightGradient) {
      float sums[kOwn][kMostRows / 2] = {};
      mainloop_.run(sums, work, rows);
      with_constant(params_.args.transposed, [&](auto by_column) { stage_product<by_column>(sums); });
    } else {
      if constexpr (Format::kIsQuantized) {
        if (mainloop_.skips(work)) {
          float zeros[kOwn][4] = {};
          return stage_product<true>(zeros);
        }
      }
      if constexpr (Format::kHasRowsOnM) {
        with_constant(rows > kBlock, [&](auto has_two) {
          float sums[1 + has_two][kPartOutputs / 2] = {};
          mainloop_.run(sums, work, rows);
          stage_product<false>(sums);
        });
      } else {
        linear<Mainloop::kLeastRows, kMostRowsOf<Format, kForm>>(work, rows);
      }
    }
  }

 private:
  using Mainloop = typename Format::template Mainloop<kForm>;
  static constexpr Dtype kDtype = Format::kDtype;
  static constexpr int kOwn = kOwnBlocks<kForm>;

  // Finds the least N from `Low` to `High` that holds the rows.
  template <int Low, int High>
  MOE_DEVICE void linear(Work const& work, int rows) {
    if constexpr (Low < High) {
      constexpr int kMiddle = (Low + High) / 16 * 8;
      if (rows <= kMiddle) linear<Low, kMiddle>(work, rows);
      else linear<kMiddle + 8, High>(work, rows);
    } else {
      float sums[kOwn][Low / 2] = {};
      mainloop_.run(sums, work, rows);
      stage_product<true>(sums);
    }
  }

  // A staging gets a row for each of wgmma's columns if kByColumn, and else one for each of its rows.
  template <bool kByColumn, int Blocks, int Values>
  MOE_DEVICE void stage_product(float (&sums)[Blocks][Values]) {
    Staging staging = storage_.staging(params_, staged_);
    Cursor<2> last{staged_.count - params_.stagings};  // to lie in this staging
    storage_.parts.empty[last.stage()].wait(last.parity());
    // Each store is four 8 by 8 matrices, 16 outputs by 16 columns, and a lane names one line of one of them.
    int line = threadIdx.x % 8, later_columns = threadIdx.x / 16 % 2;
    MOE_UNROLL
    for (int block = 0; block < Blocks; ++block) {
      int eighth = threadIdx.x / 32 % 4 * 2 + threadIdx.x / 8 % 2;  // of the block, and then of the part
      eighth = Mainloop::kInterleavesBlocks ? 2 * eighth + block
                                            : (kOwn == 1 ? warpgroup_ % 2 : block) * kBlock / 8 + eighth;
      MOE_UNROLL
      for (int i = 0; i < Values / 4; i += 2) {
        auto pair = [&](int j) {
          return encode_pair<kDtype>(sums[block][4 * i + 2 * j], sums[block][4 * i + 2 * j + 1]);
        };
        uint32_t target =
            shared_address(kByColumn ? &staging.at(8 * later_columns + line, eighth) + 8 * i * Staging::kPacks
                                     : &staging.at(8 * eighth + line, i + later_columns));
        if (4 * i + 4 < Values) store_matrices<kByColumn>(target, {pair(0), pair(1), pair(2), pair(3)});
        else store_two_transposed(target, pair(0), pair(1));
      }
    }
    storage_.parts.full[staged_.stage()].arrive();
    staged_.count += kParts<kForm>;
  }

  Params const& params_;
  Storage& storage_;
  Mainloop mainloop_;
  int warpgroup_;
  Cursor<2> staged_;
};

}  // namespace moe_gate::experts
