// What lies between an expert's two projections. moe_gate/reference/experts/activation.py is its definition.
#pragma once

#include "common/pack.cuh"

namespace moe_gate::experts {

enum class Function : int { kSilu, kGelu, kGeluTanh, kRelu, kRelu2 };

struct Activation {
  Function function;
  int gated, interleaved, limit_after;
  float alpha, limit, shift;  // no limit is infinity
  float softcap, up_softcap;  // none is 0

  bool operator==(Activation const& other) const { return memcmp(this, &other, sizeof(other)) == 0; }
};

constexpr Activation swiglu() { return {Function::kSilu, true, false, false, 1.f, INFINITY, 0.f, 0.f, 0.f}; }

struct Point {
  float value, slope;
};

MOE_DEVICE Point times_logistic(float x, float argument, float argument_slope) {
  float s = reciprocal(1.f + fast_exp(-argument));
  return {x * s, s * (1.f + x * argument_slope * (1.f - s))};
}

// cap * tanh(x / cap). The hardware's tanh has 11 bits, as float16 has.
MOE_DEVICE Point softcapped(float x, float cap) {
  float t;
  asm("tanh.approx.f32 %0, %1;" : "=f"(t) : "f"(x * reciprocal(cap)));
  return {cap * t, 1.f - t * t};
}

MOE_DEVICE Point situ(float x, float alpha, float cap) {
  Point capped = softcapped(x, cap);
  float s = reciprocal(1.f + fast_exp(-alpha * x));
  return {capped.value * s, s * (capped.slope + capped.value * alpha * (1.f - s))};
}

// Calls body(f), where f(x) is the function's `Point`. Put loops inside the body, so that the branch is taken once.
template <class Body>
MOE_DEVICE void with_function(Activation const& activation, Body body) {
  constexpr float kRootHalf = 0.70710678f, kNormalPeak = 0.39894228f, kLinear = 1.59576912f, kCubic = 0.07135482f;
  switch (activation.function) {
    case Function::kSilu:
      if (activation.softcap) return body([&](float x) { return situ(x, activation.alpha, activation.softcap); });
      return body([&](float x) { return times_logistic(x, activation.alpha * x, activation.alpha); });
    case Function::kGelu:
      return body([](float x) {
        float below = 0.5f + 0.5f * erff(kRootHalf * x);
        return Point{x * below, below + x * kNormalPeak * fast_exp(-0.5f * x * x)};
      });
    case Function::kGeluTanh:  // (1 + tanh u) / 2 is the logistic of 2u
      return body(
          [](float x) { return times_logistic(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x); });
    case Function::kRelu:
      return body([](float x) { return Point{max_nan(x, 0.f), x > 0.f ? 1.f : 0.f}; });
    case Function::kRelu2:
      return body([](float x) { return Point{max_nan(x, 0.f) * max_nan(x, 0.f), 2.f * max_nan(x, 0.f)}; });
  }
}

// The activations alone, in place of the gate's inputs. They are those of `Activated`, in half its instructions.
template <int N>
MOE_DEVICE void activate_in_place(Activation const& activation, float (&gate)[N], float const (&up)[N]) {
  auto for_each = [&](auto body) {
    MOE_UNROLL
    for (int i = 0; i < N; ++i) gate[i] = body(gate[i], up[i]);
  };
  float limit = activation.limit, shift = activation.shift;
  bool limited = limit < INFINITY;
  if (limited && !activation.limit_after) for_each([&](float x, float) { return min_nan(x, limit); });
  with_function(activation, [&](auto function) { for_each([&](float x, float) { return function(x).value; }); });
  if (limited && activation.limit_after) for_each([&](float x, float) { return min_nan(x, limit); });
  if (!activation.gated) return;
  if (float cap = activation.up_softcap)
    for_each([&](float x, float up) { return x * (softcapped(up, cap).value + shift); });
  else if (limited || shift)
    for_each([&](float x, float up) { return x * (max_nan(min_nan(up, limit), -limit) + shift); });
  else for_each([](float x, float up) { return x * up; });
}

// Eight activations, with their slopes along the gate's input and the up projection's.
struct Activated {
  float values[8], by_gate[8], by_up[8];

  // Without a gate, `gate` is the function's input and `up` is not read.
  MOE_DEVICE Activated(Activation const& activation, float const (&gate)[8], float const (&up)[8]) {
    float limit = activation.limit;
    bool limited = limit < INFINITY, limit_before = limited && !activation.limit_after;
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = limit_before && gate[i] > limit ? limit : gate[i];
    with_function(activation, [&](auto function) {
      MOE_UNROLL
      for (int i = 0; i < 8; ++i) {
        Point point = function(values[i]);
        values[i] = point.value, by_gate[i] = point.slope;
      }
    });

    float factors[8];
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) factors[i] = up[i], by_up[i] = values[i];
    if (limited) {
      MOE_UNROLL
      for (int i = 0; i < 8; ++i) {
        if ((limit_before ? gate[i] : values[i]) > limit) by_gate[i] = 0.f;
        if (!limit_before && values[i] > limit) values[i] = by_up[i] = limit;
        if (fabsf(up[i]) > limit) factors[i] = copysignf(limit, up[i]), by_up[i] = 0.f;
      }
    } else if (activation.up_softcap) {
      MOE_UNROLL
      for (int i = 0; i < 8; ++i) {
        Point capped = softcapped(up[i], activation.up_softcap);
        factors[i] = capped.value, by_up[i] *= capped.slope;
      }
    }
    if (!activation.gated) return;
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) {
      float factor = activation.shift ? factors[i] + activation.shift : factors[i];
      values[i] *= factor, by_gate[i] *= factor;
    }
  }
};

// Two words of 16-bit pairs give the pair of their first values, and that of their second.
MOE_DEVICE unsigned lower_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x5410); }
MOE_DEVICE unsigned upper_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x7632); }

// The 16-bit inputs of eight activations. In a row of 16-byte packs the gate's are one pack and the up projection's
// another, half a row on, or if interleaved they alternate through two neighbouring packs.
struct GateAndUp {
  uint4 gate, up;

  // The two packs of the `unit`-th eight activations, in a row of `units` such.
  static MOE_DEVICE int2 packs(Activation const& activation, int unit, int units) {
    if (activation.interleaved) return {2 * unit, 2 * unit + 1};
    return {unit, activation.gated ? units + unit : unit};
  }

  static MOE_DEVICE GateAndUp from_packs(Activation const& activation, uint4 a, uint4 b) {
    if (!activation.interleaved) return {a, b};
    return {{lower_halves(a.x, a.y), lower_halves(a.z, a.w), lower_halves(b.x, b.y), lower_halves(b.z, b.w)},
            {upper_halves(a.x, a.y), upper_halves(a.z, a.w), upper_halves(b.x, b.y), upper_halves(b.z, b.w)}};
  }

  MOE_DEVICE void store(Activation const& activation, uint4* row, int2 packs) const {
    if (activation.interleaved) {
      row[packs.x] = {lower_halves(gate.x, up.x), upper_halves(gate.x, up.x), lower_halves(gate.y, up.y),
                      upper_halves(gate.y, up.y)};
      row[packs.y] = {lower_halves(gate.z, up.z), upper_halves(gate.z, up.z), lower_halves(gate.w, up.w),
                      upper_halves(gate.w, up.w)};
    } else {
      row[packs.x] = gate;
      if (activation.gated) row[packs.y] = up;
    }
  }
};

}  // namespace moe_gate::experts
