// Turns what each stretch of time adds to the state into the states that enter the segments, of several stretches each.
#pragma once

#include "recurrent/kernels/state.cuh"

template <class Config> struct SegmentCarry {
  static constexpr int kThreads = 128, kInFlight = 12, kWidth = Vector<float>::kWidth;

  struct Params {
    Timeline stretches;
    Matrix<float> added, entering, initial, final;
    Divisor blocks_per_head, row_vectors, stretches_per_segment;
    int segments, first_stretch, end_stretch;  // nothing is known of the other stretches
    int reverse;
  };

  static INLINE void run(const Params& p) {
    FlatIndex flat{blockIdx.x};
    FlatIndex vector{flat.take(p.blocks_per_head) * kThreads + threadIdx.x};
    const int head = flat.take(p.stretches.heads), batch = flat.rest, count = p.stretches.segments;
    const int column = vector.take(p.row_vectors) * kWidth, row = vector.rest;
    ptx::follow_previous_kernel();
    if (row >= p.added.rows) return;

    const float* const added = p.added.from({batch, head * count, row, column}).corner;
    float* const entering = p.entering.from({batch, head * p.segments, row, column}).corner;
    const auto stretch_at = [&](int turn) { return p.reverse ? count - 1 - turn : turn; };
    const auto added_by = [&](int turn) INLINE_LAMBDA {
      const int stretch = stretch_at(turn);
      const auto* terms = reinterpret_cast<const Vector<float>*>(added + stretch * p.added.head_stride);
      return stretch >= p.first_stretch && stretch < p.end_stretch ? *terms : Vector<float>{};
    };
    Vector<float> terms[kInFlight];
    float state[kWidth];
    UNROLL for (int i = 0; i < kInFlight; ++i) terms[i] = added_by(i);
    UNROLL for (int j = 0; j < kWidth; ++j) state[j] = p.initial.from({batch, head, row, column}).read(0, j);
    const float decay = decay_of(p.stretches.decay, head);
    const Carry whole(decay, p.stretches.segment_length);
    const Carry last(decay, p.stretches.length - (count - 1) * p.stretches.segment_length);

    KEEP_ROLLED for (int first = 0, entered = -1; first < count; first += kInFlight) {
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        if (first + i >= count) break;
        const int stretch = stretch_at(first + i), segment = p.stretches_per_segment.divide(stretch);
        if (segment != entered)
          ptx::store_global(entering + segment * p.entering.head_stride, Vector<float>::rounded(state).words);
        entered = segment;
        const Carry carry = stretch == count - 1 ? last : whole;
        UNROLL for (int j = 0; j < kWidth; ++j)
          state[j] = fmaf(state[j], carry.value, fmaf(state[j], carry.remainder, terms[i][j]));
        terms[i] = added_by(first + i + kInFlight);
      }
    }
    p.final.from({batch, head, row, column}).write_vector(Vector<float>::rounded(state));
  }

 private:
  // Its rounding error would compound from stretch to stretch.
  struct Carry {
    float value, remainder;

    INLINE Carry(float decay, int tokens) {
      const double exact = Power(decay, tokens).value;
      value = exact;
      remainder = exact - value;
    }
  };
};
