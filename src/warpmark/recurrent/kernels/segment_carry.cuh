// Turns what each segment adds to the state into the state that enters it, in place.
#pragma once

#include "recurrent/kernels/state.cuh"

template <class Config> struct SegmentCarry {
  static constexpr int kThreads = 256, kInFlight = 16;

  struct Params {
    Timeline timeline;
    Matrix<float> states, initial, final;
    Divisor blocks_per_head, columns;
    int reverse;
  };

  static INLINE void run(const Params& p) {
    FlatIndex flat{blockIdx.x};
    FlatIndex element{flat.take(p.blocks_per_head) * kThreads + threadIdx.x};
    const int head = flat.take(p.timeline.heads), batch = flat.rest, segments = p.timeline.segments;
    const int column = element.take(p.columns), row = element.rest;
    ptx::follow_previous_kernel();
    if (row >= p.states.rows) return;

    const float decay = decay_of(p.timeline.decay, head);
    const double whole_carry = Power(decay, p.timeline.segment_length).value;
    const double last_carry = Power(decay, p.timeline.length - (segments - 1) * p.timeline.segment_length).value;
    float* const states = p.states.from({batch, head * segments, row, column}).corner;
    const auto segment_at = [&](int turn) { return p.reverse ? segments - 1 - turn : turn; };

    float state = p.initial.from({batch, head, row, column}).read(0, 0);
    KEEP_ROLLED for (int first = 0; first < segments; first += kInFlight) {
      float added[kInFlight];
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        added[i] = first + i < segments ? states[segment_at(first + i) * p.states.head_stride] : 0.f;
      }
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        if (first + i >= segments) break;
        const int segment = segment_at(first + i);
        states[segment * p.states.head_stride] = state;
        state = state * (segment == segments - 1 ? last_carry : whole_carry) + added[i];
      }
    }
    const Region<float> final = p.final.from({batch, head, row, column});
    if (final.holds(0, 0)) *final.corner = state;
  }
};
