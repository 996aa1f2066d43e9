// Powers of the decay and their derivatives. Only products of the decay are formed, never its logarithm or
// its inverse, so zero and negative decays need no special case.
#pragma once

#include "tiles/registers.cuh"

constexpr int kChunk = 64;  // tokens that one step of a scan takes

INLINE float decay_of(const Matrix<float>& decay, int head) {
  return decay.exists() ? decay.data[head * decay.head_stride] : 1.f;
}

// decay^n and its derivative, or zeros for a negative n. Each squaring doubles the error, hence the doubles.
struct Power {
  double value = 0, slope = 0;

  INLINE Power(float decay, int n) {
    if (n == 0) value = 1;
    if (n <= 0) return;
    double below = 1, square = decay;
    KEEP_ROLLED for (int bits = n - 1; bits != 0; bits >>= 1, square *= square) {
      if (bits & 1) below *= square;
    }
    value = below * decay;
    slope = below * n;
  }

  // The weight of a score between tokens `lag` apart.
  INLINE float mask(int lag, bool include_current) const { return lag == 0 && !include_current ? 0.f : float(value); }
};

// A hidden score may have overflowed, and zero times that is NaN.
INLINE float masked(float score, float weight) { return weight == 0.f ? 0.f : score * weight; }

// A table read at an exponent that rises or falls by one with each token.
template <bool kFalling> struct Ramp {
  const float* origin;
  INLINE float operator()(int tokens) const { return origin[kFalling ? -tokens : tokens]; }
};

// Tables over the exponents from -kChunk to kChunk.
struct ChunkPowers {
  using Table = float[2 * kChunk + 1];
  Table value, slope, mask;
  float remainder[kChunk + 1];  // what rounding took from value[kChunk + n]

  // Called by a warpgroup.
  INLINE void fill(float decay, bool include_current) {
    const int n = thread_in_group();
    if (n < kChunk) value[n] = slope[n] = mask[n] = 0.f;
    if (n > kChunk) return;
    const Power power(decay, n);
    value[kChunk + n] = power.value;
    slope[kChunk + n] = power.slope;
    mask[kChunk + n] = power.mask(n, include_current);
    remainder[n] = power.value - float(power.value);
  }

  // From token `first` of a chunk on, by the distance from the chunk's start or, if kFromEnd, from its end.
  template <bool kFromEnd> static INLINE Ramp<kFromEnd> by_distance(const Table& table, int length, int first) {
    return {table + kChunk + (kFromEnd ? length - first : first)};
  }

  // By the lag of this thread's scores, to be read at row_offset(i) - column_offset(i).
  template <bool kReverse> static INLINE Ramp<kReverse> by_lag(const Table& table) {
    return by_distance<kReverse>(table, 0, thread_row() - thread_column());
  }
};

// Writes each warp's share of a head's decay gradient into row `first + warp` of a [shares, heads] matrix.
INLINE void write_decay_share(const Matrix<float>& shares, int first, int head, float share) {
  share = sum_over_warp(share);
  if (lane_index() == 0) *shares.from({0, 0, first + warp_in_group(), head}).corner = share;
}
