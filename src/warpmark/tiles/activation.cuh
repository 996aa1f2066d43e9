// The functions of the elementwise operations and of a product's epilogue. Each is as accurate as a result of type
// Element needs, and keeps NaN.
#pragma once

#include "tiles/ptx.cuh"

struct Relu {
  template <class Element> static INLINE float of(float x) { return ptx::greater_or_nan(x, 0.f); }
};

struct Tanh {
  template <class Element> static INLINE float of(float x) { return tanhf(x); }
};

// gelu(x) = max(x, 0) - |x| Q(|x|), where Q is the normal distribution's upper tail. Unlike 1 + erf this does not
// cancel for negative x, and log2 Q is nearly a parabola.
struct Gelu {
  template <class Element> static INLINE float of(float x) {
    const float size = fminf(fabsf(x), 14.f);  // both fits give Q = 0 there, and infinity times 0 is avoided
    return fmaf(-size, ptx::exp2(log2_tail<Element>(size)), ptx::greater_or_nan(x, 0.f));
  }

 private:
  // Weighted minimax fits. Up to 3, Q's relative error is under 1e-6 and 4e-5.
  template <class Element> static INLINE float log2_tail(float x) {
    if constexpr (kSame<Element, float>) {
      return polynomial(x, -1.f, -1.15110481f, -0.459216177f, -0.0524525233f, 0.00695715286f, -1.71881788e-6f,
                        -2.8261845e-4f, 7.85277152e-5f, -1.15413841e-5f, 9.32986836e-7f, -3.25126344e-8f);
    } else {
      return polynomial(x, -1.f, -1.15062654f, -0.460924923f, -0.0507177338f, 0.00660616811f, -4.05033206e-4f);
    }
  }

  template <class... Higher> static INLINE float polynomial(float x, float constant, Higher... higher) {
    if constexpr (sizeof...(higher) == 0) return constant;
    else return fmaf(polynomial(x, higher...), x, constant);
  }
};
