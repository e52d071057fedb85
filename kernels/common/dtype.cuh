// Element types that are known only at run time, where a template parameter would buy no speed.
#pragma once

#include "common/math.cuh"

namespace moe_gate {

enum class Dtype : int { kFloat32, kBFloat16, kFloat16 };

template <Dtype kDtype>
struct Codec;

template <>
struct Codec<Dtype::kFloat32> {
  using Bits = float;
  static MOE_DEVICE float decode(Bits bits) { return bits; }
  static MOE_DEVICE Bits encode(float x) { return x; }
};

template <>
struct Codec<Dtype::kBFloat16> {
  using Bits = uint16_t;
  static MOE_DEVICE float decode(Bits bits) { return __uint_as_float(uint32_t(bits) << 16); }
  static MOE_DEVICE Bits encode(float x) {
    Bits bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
  }
};

template <>
struct Codec<Dtype::kFloat16> {
  using Bits = uint16_t;
  static MOE_DEVICE float decode(Bits bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
  static MOE_DEVICE Bits encode(float x) {
    Bits bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
  }
};

// Two values in one register, the first in its lower half.
template <Dtype kDtype>
MOE_DEVICE uint32_t encode_pair(float first, float second) {
  uint32_t bits;
  if constexpr (kDtype == Dtype::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  }
  return bits;
}

// Calls body(codec). Put loops inside the body, so that the branch is taken once.
template <class Body>
MOE_DEVICE void with_codec(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat32) {
    body(Codec<Dtype::kFloat32>{});
  } else if (dtype == Dtype::kBFloat16) {
    body(Codec<Dtype::kBFloat16>{});
  } else {
    body(Codec<Dtype::kFloat16>{});
  }
}

template <class Codec>
MOE_DEVICE float load(Codec, void const* array, int64_t index) {
  return Codec::decode(static_cast<typename Codec::Bits const*>(array)[index]);
}

template <class Codec>
MOE_DEVICE void store(Codec, void* array, int64_t index, float x) {
  static_cast<typename Codec::Bits*>(array)[index] = Codec::encode(x);
}

}  // namespace moe_gate
