// The running softmax of a thread's two rows, and where its results go.
#pragma once

#include "tiles/gather.cuh"

#define NEGATIVE_INFINITY __uint_as_float(0xff800000u)

// The scale as sign times magnitude. A scale of zero has sign 0 and magnitude 1, so that maxima stay maxima and
// hidden scores stay hidden.
struct Scale {
  float sign, magnitude, log2_magnitude;  // the last is the magnitude times log2(e)

  // The weight of a score, against a maximum that is at least as large.
  INLINE float weight(float score, float maximum) const {
    return ptx::exp2((score - finite_or_zero(maximum)) * log2_magnitude);
  }
  static INLINE float finite_or_zero(float maximum) { return maximum == NEGATIVE_INFINITY ? 0.f : maximum; }
};

// A row's reference score, and the sum of its weights against that. The reference is its largest signed score
// so far, or not far below it.
struct alignas(8) RowTotals {
  float maximum, sum;

  INLINE float normaliser() const { return sum == 0.f ? 0.f : __fdividef(1.f, sum); }
  template <class Element> INLINE float lse(const Scale& scale) const {
    return fmaf(maximum, scale.magnitude, kSame<Element, float> ? logf(sum) : __logf(sum));
  }
};

template <class Element> struct Results {
  TiledMatrix<Element> output;
  TiledMatrix<float> partial_outputs;  // a matrix of unnormalised rows for each slot, along the batch dimension
  Matrix<float> lse, partial_totals;
};

struct Softmax {
  RowTotals rows[2];  // with this thread's share of each sum
  float decay[2];     // what the last block did to the earlier weights
  bool has_decayed;   // the same in a whole warp; if not, both factors are one

  INLINE void reset() { rows[0] = rows[1] = {NEGATIVE_INFINITY, 0.f}; }

  // For blocks that some row does not see whole, and for every block under a scale that is not positive.
  template <int kKeys>
  static INLINE void mask(Accumulator<kKeys>& scores, const int (&visible)[2], const Scale& scale) {
    if (scale.sign != 1.f) scores.scale_rows({scale.sign, scale.sign});
    const int limits[2] = {visible[0] - thread_column(), visible[1] - thread_column()};
    UNROLL for (int i = 0; i < scores.kCount; ++i) {
      if (column_offset(i) >= limits[row_half(i)]) scores[i] = NEGATIVE_INFINITY;
    }
  }

  // Turns a block's scores into weights. Unless kIsExact, the references stay while no weight passes 2^kHeadroom,
  // which spares most blocks the shuffles and the rescaling of the outputs.
  template <bool kIsExact, int kKeys> INLINE void absorb(Accumulator<kKeys>& scores, const Scale& scale) {
    constexpr float kHeadroom = 8.f;
    // Subtracting the reference after the scaling saves an instruction, but the offset's rounding error grows with it.
    constexpr float kLargestOffset = 256.f;
    float maxima[4], offsets[2], sums[4];
    UNROLL for (int i = 0; i < scores.kCount; ++i) maxima[i % 4] = i < 4 ? scores[i] : fmaxf(maxima[i % 4], scores[i]);
    bool must_move = false;
    UNROLL for (int half = 0; half < 2; ++half) {
      maxima[half] = fmaxf(maxima[2 * half], maxima[2 * half + 1]);
      offsets[half] = rows[half].maximum * scale.log2_magnitude;
      must_move |= (fmaf(maxima[half], scale.log2_magnitude, -offsets[half]) > kHeadroom) |
                   (fabsf(offsets[half]) > kLargestOffset);
      decay[half] = 1.f;
    }
    has_decayed = kIsExact || __any_sync(~0u, must_move);
    if (has_decayed) {
      float bases[2];
      UNROLL for (int half = 0; half < 2; ++half) {
        float maximum = fmaxf(maxima[half], rows[half].maximum);
        UNROLL for (int bit = 1; bit < 4; bit *= 2) maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, bit));
        decay[half] = scale.weight(rows[half].maximum, maximum);
        rows[half] = {maximum, rows[half].sum * decay[half]};
        bases[half] = Scale::finite_or_zero(maximum);
        offsets[half] = bases[half] * scale.log2_magnitude;
      }
      if (kIsExact || __any_sync(~0u, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > kLargestOffset)) {
        UNROLL for (int i = 0; i < scores.kCount; ++i) scores[i] -= bases[row_half(i)];
        offsets[0] = offsets[1] = 0.f;
      }
    }
    UNROLL for (int i = 0; i < scores.kCount; ++i) {
      scores[i] = ptx::exp2(fmaf(scores[i], scale.log2_magnitude, -offsets[row_half(i)]));
      sums[i % 4] = i < 4 ? scores[i] : sums[i % 4] + scores[i];
    }
    UNROLL for (int half = 0; half < 2; ++half) rows[half].sum += sums[2 * half] + sums[2 * half + 1];
  }

  INLINE RowTotals totals(int half) const { return {rows[half].maximum, sum_over_row(rows[half].sum)}; }
};
