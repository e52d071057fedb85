// From 4-bit codes and their scale to pairs of 16-bit weights, each rounded once. A `Codes` is made from one scale:
//
//   pair<kAnyScale>(word, i)   nibbles i and i + 4 of a word, scaled
//   is_unusual()               whether this scale needs kAnyScale, which takes more instructions
//
// Widening is what limits these kernels, so each instruction of the usual way counts.
#pragma once

#include "experts/quantized/four_bit.cuh"

namespace moe_gate::experts {

constexpr uint32_t kBothHalves = 0x00010001;

// An e2m1 code whose three lower bits lie at the end of a bfloat16's exponent and the start of its mantissa has 2^-126
// of its value, the subnormal 0.5 included. One factor makes up for that and scales it, for scales of up to 2.
template <Dtype kOperands>
class Mxfp4Codes {
 public:
  static constexpr Dtype kDtype = kOperands;
  using Scale = uint8_t;

  Mxfp4Codes() = default;
  MOE_DEVICE explicit Mxfp4Codes(unsigned scale) : factors_(powers(scale + 126)) {}

  MOE_DEVICE bool is_unusual() const { return factors_ > powers(254); }

  // The signs of a byte's two nibbles come from one copy of the word, and their magnitudes from a copy that lies six
  // bits lower. That leaves the upper nibble in its place, and the lower one a shift away.
  template <bool kAnyScale>
  MOE_DEVICE uint32_t pair(uint32_t word, int i) const {
    uint32_t signs = i / 2 ? word : word << 8, magnitudes = i / 2 ? word >> 6 : word << 2, both;
    asm("lop3.b32 %0, %1, %2, 0x88008800, 0xe4;" : "=r"(both) : "r"(signs), "r"(magnitudes));
    uint32_t pair = (i % 2 ? both : both << 4) & 0x81c081c0;
    if constexpr (kAnyScale) {
      unsigned scale = (unshared(factors_) >> 23) - 126;
      pair = multiply(multiply(pair, powers(min(scale, 128) + 126)), scale == 255 ? ~0u : powers(max(scale, 128) - 1));
    } else {
      pair = multiply(pair, factors_);
    }
    if constexpr (kDtype == Dtype::kBFloat16) return pair;
    else return encode_pair<kDtype>(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
  }

 private:
  static MOE_DEVICE constexpr uint32_t powers(unsigned biased_exponent) { return biased_exponent * (kBothHalves << 7); }

  static MOE_DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  uint32_t factors_;
};

// A code in the four bits that end with the exponent's last is a tiny multiple of itself, subnormal or not. So one
// multiply-add gives (code - 8) times a scale that is normal, below 1/2, and of the weights' dtype.
template <Dtype kOperands, Dtype kScales>
class Int4Codes {
 public:
  static_assert(kIsHalf<kScales>);
  static constexpr Dtype kDtype = kOperands;
  using Scale = uint16_t;

  Int4Codes() = default;
  MOE_DEVICE explicit Int4Codes(unsigned scale)
      : factors_(scale * kBothHalves + exponents(kBias + 2)),
        addends_(multiply_add(factors_, exponents(1) | kSigns, kSigns)) {}

  // Shifting by 17 drops the second copy of the scale, and the sign of the first.
  MOE_DEVICE bool is_unusual() const {
    return kScales != kDtype || (factors_ - exponents(kBias + 3)) << 17 >= (exponents(kBias - 2) << 17);
  }

  template <bool kAnyScale>
  MOE_DEVICE uint32_t pair(uint32_t word, int i) const {
    if constexpr (kAnyScale) {
      uint32_t codes =
          multiply_add(tiny(word, i), exponents(2 * kBias), exponents(kBias + 1) | kSigns);  // for a scale of 1/4
      float scale = Codec<kScales>::decode(unshared(factors_) - exponents(kBias + 2));
      auto scaled = [&](uint16_t code) { return 4.f * Codec<kDtype>::decode(code) * scale; };
      return encode_pair<kDtype>(scaled(codes), scaled(codes >> 16));
    } else {
      return multiply_add(tiny(word, i), factors_, addends_);
    }
  }

 private:
  static constexpr uint32_t kSigns = 0x8000 * kBothHalves;
  static constexpr int kMantissa = kDtype == Dtype::kBFloat16 ? 7 : 10, kBias = kDtype == Dtype::kBFloat16 ? 127 : 15;

  static MOE_DEVICE constexpr uint32_t exponents(int field) { return (field << kMantissa) * kBothHalves; }

  static MOE_DEVICE uint32_t tiny(uint32_t word, int i) {
    constexpr int kPlace = kMantissa - 3;
    return (4 * i < kPlace ? word << (kPlace - 4 * i) : word >> (4 * i - kPlace)) & (15 << kPlace) * kBothHalves;
  }

  static MOE_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
    if constexpr (kDtype == Dtype::kBFloat16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }

  uint32_t factors_, addends_;
};

template <Dtype kDtype>
using Mxfp4 = FourBit<Mxfp4Codes<kDtype>>;
template <Dtype kDtype, Dtype kScales>
using Int4 = FourBit<Int4Codes<kDtype, kScales>>;

}  // namespace moe_gate::experts
