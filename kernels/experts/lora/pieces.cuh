// How the adapters' kernels share out the rows. An expert's rows are cut into as few pieces as hold them, and each
// piece makes its own part of a factor's gradient.
#pragma once

#include "common/dynamic_scheduler.cuh"

namespace moe_gate::experts::lora {

// Pieces are numbered without a prefix sum. An expert's first piece has the expert's number. After those comes a number
// for each multiple of `piece_rows`, and an expert's further pieces take those of the multiples among its rows.
struct Pieces {
  Segments experts;
  int piece_rows;

  struct Piece {
    int expert, index, count;  // the index-th of the expert's `count`
  };

  MOE_HOST_DEVICE int numbers() const { return experts.cuts + ceil_div(experts.total, piece_rows); }
  MOE_DEVICE int count(int expert) const { return ceil_div(experts.length(expert), piece_rows); }

  MOE_DEVICE int number(int expert, int index) const {
    return index == 0 ? expert : experts.cuts + ceil_div(experts.begin(expert), piece_rows) + index - 1;
  }

  // By a whole warp. If no piece has the number, the result's index is not below its count.
  MOE_DEVICE Piece find(int number) const {
    if (number < experts.cuts) return {number, 0, count(number)};
    int row = (number - experts.cuts) * piece_rows, ended = 0;
    for (int expert = threadIdx.x % 32; expert < experts.cuts; expert += 32) ended += experts.begin(expert + 1) <= row;
    int expert = __reduce_add_sync(kWholeWarp, ended), index = number - this->number(expert, 1) + 1;
    return {expert, index, expert < experts.cuts && index > 0 ? count(expert) : index};
  }
};

}  // namespace moe_gate::experts::lora
