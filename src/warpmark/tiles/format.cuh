// How float32 values become tensor-core operands.
#pragma once

#include "tiles/ptx.cuh"

template <class Number> INLINE float2 unpack(u32 pair) {
  if constexpr (kSame<Number, float16>) return {ptx::widen_float16(pair), ptx::widen_float16(pair >> 16)};
  else return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

template <class Element> INLINE float widen(Element value) {
  if constexpr (kSame<Element, float>) return value;
  else return unpack<Element>(value.bits).x;
}

// A value as the sum of kParts 16-bit numbers, largest first. Three bfloat16 parts hold a float32 over nearly
// its whole range.
template <class Number_, int kParts_ = 1> struct Format {
  using Number = Number_;
  static constexpr int kParts = kParts_;

  template <int kWords> static INLINE void split(u32 (&words)[kParts][kWords], int index, float low, float high) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      words[part][index] = ptx::pack<Number>(low, high);
      const float2 taken = unpack<Number>(words[part][index]);
      low -= taken.x;
      high -= taken.y;
    }
  }

  template <int kWords> static INLINE float2 join(const u32 (&words)[kParts][kWords], int index) {
    float2 sum = unpack<Number>(words[kParts - 1][index]);
    UNROLL for (int part = kParts - 2; part >= 0; --part) {
      const float2 larger = unpack<Number>(words[part][index]);
      sum = {sum.x + larger.x, sum.y + larger.y};
    }
    return sum;
  }
};

// The operands that hold elements exactly.
template <class Element>
using OperandFormat = typename Choose<kSame<Element, float>, Format<bfloat16, 3>, Format<Element>>::Type;

// Whether elements can be copied into operands of this format as they are.
template <class Element, class Format>
constexpr bool kIsNative = kSame<Element, typename Format::Number> && Format::kParts == 1;
