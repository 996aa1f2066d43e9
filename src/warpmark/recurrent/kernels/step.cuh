// One decoding step. It reads the state once and writes it once, so memory alone sets its speed.
#pragma once

#include "recurrent/kernels/decay.cuh"

template <class Config> struct Step {
  using Element = typename Config::Element;
  using Output = typename Config::Output;
  static constexpr int kThreads = 256, kInFlight = 4, kWidth = Vector<float>::kWidth;

  // A block takes `slice_rows` rows of the state and `lanes` vectors of each. Row slices give partial
  // contexts, which lie along the head dimension.
  struct Params {
    Matrix<Element> query, key, value;
    Matrix<float> decay, state, new_state;
    Matrix<Output> context;
    Divisor heads, row_slices, column_slices, lanes;
    int slice_rows, include_current;
  };

  static INLINE void run(const Params& p) {
    FlatIndex flat{blockIdx.x};
    const int first_column = flat.take(p.column_slices) * p.lanes * kWidth, row_slice = flat.take(p.row_slices);
    const int head = flat.take(p.heads), batch = flat.rest;
    FlatIndex thread{threadIdx.x};
    const int column = first_column + thread.take(p.lanes) * kWidth, row_step = p.lanes.divide(kThreads);
    const int end = lesser((row_slice + 1) * p.slice_rows, p.query.columns);
    ptx::follow_previous_kernel();

    const float decay = decay_of(p.decay, head);
    float value[kWidth], context[kWidth] = {};
    UNROLL for (int j = 0; j < kWidth; ++j) value[j] = p.value.from({batch, head, 0, column}).read(0, j);

    KEEP_ROLLED for (int row = row_slice * p.slice_rows + thread.rest; row < end; row += kInFlight * row_step) {
      Vector<float> states[kInFlight];
      float query[kInFlight], key[kInFlight];
      p.state.from({batch, head, row, column}).read_vectors(states, row_step);
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        query[i] = p.query.from({batch, head, 0, row}).read(0, i * row_step);
        key[i] = p.key.from({batch, head, 0, row}).read(0, i * row_step);
      }
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        float state[kWidth] = {};
        states[i].add_to(state);
        UNROLL for (int j = 0; j < kWidth; ++j) {
          const float updated = fmaf(key[i], value[j], state[j]);
          context[j] = fmaf(query[i], p.include_current ? updated : state[j], context[j]);
          state[j] = decay * updated;
        }
        p.new_state.from({batch, head, row, column}).write_vector(Vector<float>::rounded(state), i * row_step);
      }
    }

    float* const partial = reinterpret_cast<float*>(shared_memory);
    UNROLL for (int j = 0; j < kWidth; ++j) partial[threadIdx.x * kWidth + j] = context[j];
    __syncthreads();
    constexpr int kOutputWidth = Vector<Output>::kWidth;
    const int columns = p.lanes * kWidth, output_column = threadIdx.x * kOutputWidth;
    if (output_column >= columns) return;
    float sums[kOutputWidth] = {};
    for (int first = output_column; first < kThreads * kWidth; first += columns) {
      UNROLL for (int j = 0; j < kOutputWidth; ++j) sums[j] += partial[first + j];
    }
    p.context.from({batch, row_slice * p.heads + head, 0, first_column + output_column})
        .write_vector(Vector<Output>::rounded(sums));
  }
};
