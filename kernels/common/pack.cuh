// What one thread moves at a time: 16 bytes where every row starts on 16 bytes, and else one element.
#pragma once

#include <cstring>
#include <type_traits>

#include "common/dtype.cuh"
#include "common/launch.cuh"

namespace moe_gate {

template <class Codec, bool kWide>
struct Pack {
  using Bits = typename Codec::Bits;
  using Word = std::conditional_t<kWide, uint4, Bits>;
  static constexpr int kSize = sizeof(Word) / sizeof(Bits);

  Word word;  // unpacked only on use, so that loads in flight hold few registers

  MOE_DEVICE float operator[](int i) const {
    Bits bits[kSize];
    memcpy(bits, &word, sizeof(Word));
    return Codec::decode(bits[i]);
  }

  // Zeros unless `wanted`. Here and in `store`, the index counts packs.
  static MOE_DEVICE Pack load(void const* array, int64_t index, bool wanted) {
    Word word{};
    if (wanted) word = static_cast<Word const*>(array)[index];
    return {word};
  }

  // Element i is value(i).
  template <class Value>
  static MOE_DEVICE void store(void* array, int64_t index, Value value) {
    Bits encoded[kSize];
    MOE_UNROLL
    for (int i = 0; i < kSize; ++i) encoded[i] = Codec::encode(value(i));
    Word word;
    memcpy(&word, encoded, sizeof(Word));
    static_cast<Word*>(array)[index] = word;
  }
};

// How the rows of one call are cut into packs.
struct Packing {
  bool wide;
  int packs;  // in a row

  template <class... Arrays>
  Packing(int width, Dtype dtype, Arrays... arrays) {
    int per_pack = dtype == Dtype::kFloat32 ? 4 : 8;
    wide = width % per_pack == 0 && (reinterpret_cast<uintptr_t>(arrays) | ...) % 16 == 0;
    packs = wide ? width / per_pack : width;
  }
};

constexpr int kRowThreads = 256;

// The pack that a thread owns, in a grid with one thread for each pack of each row.
struct Cell {
  int64_t index, row;
  int column;

  static Geometry geometry(int64_t rows, int packs) {
    return {dim3(unsigned((rows * packs + kRowThreads - 1) / kRowThreads)), kRowThreads};
  }

  MOE_DEVICE explicit Cell(int packs)
      : index(int64_t(blockIdx.x) * kRowThreads + threadIdx.x), row(index / packs), column(int(index - row * packs)) {}
};

// A kernel's parameter: the caller's arguments, and the number of packs in a row.
template <class Arguments>
struct Packed : Arguments {
  int packs;
};

template <auto Wide, auto Narrow, class Arguments>
cudaError_t launch_packed(Geometry const& geometry, Queue queue, Packing packing, Arguments const& args) {
  Packed<Arguments> packed{args, packing.packs};
  return packing.wide ? launch<Wide>(geometry, queue, packed) : launch<Narrow>(geometry, queue, packed);
}

}  // namespace moe_gate
