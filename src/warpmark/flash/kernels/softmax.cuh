// The running softmax of a thread's two rows, and where its results go.
#pragma once

#include "tiles/gather.cuh"

#define NEGATIVE_INFINITY __uint_as_float(0xff800000u)

// The scale as sign times magnitude. A scale of zero has sign 0 and magnitude 1, so that maxima stay maxima and
// hidden scores stay hidden.
struct Scale {
  float sign, magnitude, log2_magnitude;  // the last is the magnitude times log2(e)

  // The weight of a score, against a maximum that is at least as large.
  INLINE float weight(float score, float maximum) const { return ptx::exp2((score - finite_or_zero(maximum)) * log2_magnitude); }
  static INLINE float finite_or_zero(float maximum) { return maximum == NEGATIVE_INFINITY ? 0.f : maximum; }
};

// A row's largest signed score, and the sum of its weights against that.
struct alignas(8) RowTotals {
  float maximum, sum;

  INLINE float normaliser() const { return sum == 0.f ? 0.f : 1.f / sum; }
  INLINE float lse(const Scale& scale) const { return fmaf(maximum, scale.magnitude, logf(sum)); }
};

template <class Element> struct Results {
  TiledMatrix<Element> output;
  TiledMatrix<float> partial_outputs;  // a matrix of unnormalised rows for each slot, along the batch dimension
  Matrix<float> lse, partial_totals;
};

struct Softmax {
  RowTotals rows[2];  // with this thread's share of each sum
  float decay[2];     // what the last block did to the earlier weights

  INLINE void reset() { rows[0] = rows[1] = {NEGATIVE_INFINITY, 0.f}; }

  // For blocks that some row does not see whole, and for every block under a scale that is not positive.
  template <int kKeys> static INLINE void mask(Accumulator<kKeys>& scores, const int (&visible)[2], const Scale& scale) {
    const int limits[2] = {visible[0] - thread_column(), visible[1] - thread_column()};
    UNROLL for (int i = 0; i < scores.kCount; ++i) {
      scores[i] = column_offset(i) < limits[row_half(i)] ? scores[i] * scale.sign : NEGATIVE_INFINITY;
    }
  }

  // Turns a block's scores into weights.
  template <bool kIsExact, int kKeys> INLINE void absorb(Accumulator<kKeys>& scores, const Scale& scale) {
    float maxima[4] = {rows[0].maximum, scores[1], rows[1].maximum, scores[3]}, bases[2], offsets[2], sums[4];
    UNROLL for (int i = 0; i < scores.kCount; ++i) maxima[i % 4] = fmaxf(maxima[i % 4], scores[i]);
    UNROLL for (int half = 0; half < 2; ++half) {
      float maximum = fmaxf(maxima[2 * half], maxima[2 * half + 1]);
      UNROLL for (int bit = 1; bit < 4; bit *= 2) maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, bit));
      decay[half] = scale.weight(rows[half].maximum, maximum);
      rows[half].maximum = maximum;
      bases[half] = Scale::finite_or_zero(maximum);
      offsets[half] = bases[half] * scale.log2_magnitude;
    }
    // Subtracting after the scaling saves an instruction, but the offset's rounding error grows with its size.
    if (kIsExact || __any_sync(~0u, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > 256.f)) {
      UNROLL for (int i = 0; i < scores.kCount; ++i) scores[i] -= bases[row_half(i)];
      offsets[0] = offsets[1] = 0.f;
    }
    UNROLL for (int i = 0; i < scores.kCount; ++i) {
      scores[i] = ptx::exp2(fmaf(scores[i], scale.log2_magnitude, -offsets[row_half(i)]));
      sums[i % 4] = i < 4 ? scores[i] : sums[i % 4] + scores[i];
    }
    UNROLL for (int half = 0; half < 2; ++half) rows[half].sum = fmaf(rows[half].sum, decay[half], sums[2 * half] + sums[2 * half + 1]);
  }

  INLINE RowTotals totals(int half) const {
    RowTotals row = rows[half];
    UNROLL for (int bit = 1; bit < 4; bit *= 2) row.sum += __shfl_xor_sync(~0u, row.sum, bit);
    return row;
  }
};
