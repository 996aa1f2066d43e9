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

// What the decay does within a chunk, as values and as slopes.
struct ChunkWeights {
  // By the distance from index kChunk. Tokens past a short chunk's end are zeros, so any weight does for them.
  float distances[2 * kChunk];
  float by_lag[2 * kChunk];  // for the score in row r and column c, at kChunk + r - c

  // Token t of a chunk lies t from its start and length - t from its end.
  INLINE const float* by_distance(bool to_end, int length) const { return distances + kChunk - (to_end ? length : 0); }
  INLINE float across(int length) const { return distances[kChunk - length]; }

  // To be read at row_offset(i) - column_offset(i).
  INLINE const float* for_scores() const { return by_lag + kChunk + thread_row() - thread_column(); }

  // Stores the weight of exponent n, from -63 to 64.
  INLINE void set(int n, bool reverse, float weight, float score_weight) {
    if (n >= 0) distances[kChunk - n] = weight;
    if (n > 0 && n < kChunk) distances[kChunk + n] = weight;
    if (n < kChunk) by_lag[kChunk + (reverse ? -n : n)] = score_weight;
  }
};

struct ChunkPowers {
  ChunkWeights value, slope;
  float remainder[kChunk + 1];  // what rounding took from value.across(length)

  // Called by a warpgroup.
  INLINE void fill(float decay, bool reverse, bool include_current) {
    const int n = kChunk - thread_in_group();
    const Power power(decay, n);
    value.set(n, reverse, power.value, power.mask(n, include_current));
    slope.set(n, reverse, power.slope, power.slope);
    if (n >= 0) remainder[n] = power.value - float(power.value);
  }
};

// Writes each warp's share of a head's decay gradient into row `first + warp` of a [shares, heads] matrix.
INLINE void write_decay_share(const Matrix<float>& shares, int first, int head, float share) {
  share = sum_over_warp(share);
  if (lane_index() == 0) *shares.from({0, 0, first + warp_in_group(), head}).corner = share;
}
