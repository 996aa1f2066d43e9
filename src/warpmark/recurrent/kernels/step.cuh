// One decoding step. It reads the state once and writes it once, so memory alone sets its speed.
#pragma once

#include "recurrent/kernels/decay.cuh"

template <class Config> struct Step {
  using Element = typename Config::Element;
  using Output = typename Config::Output;
  static constexpr int kThreads = Config::kThreads, kInFlight = Config::kInFlight, kWidth = Vector<float>::kWidth;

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

    float context[kWidth] = {};
    KEEP_ROLLED for (int row = row_slice * p.slice_rows + thread.rest; row < end; row += kInFlight * row_step) {
      // Nothing is used before every load is under way.
      Vector<float> states[kInFlight];
      Element query[kInFlight], key[kInFlight], value[kWidth];
      p.state.from({batch, head, row, column}).read_vectors(states, row_step);
      read_elements(query, p.query.from({batch, head, 0, row}), row_step);
      read_elements(key, p.key.from({batch, head, 0, row}), row_step);
      read_elements(value, p.value.from({batch, head, 0, column}), 1);
      const float decay = decay_of(p.decay, head);
      const Region<float> new_state = p.new_state.from({batch, head, row, column});
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        float state[kWidth];
        UNROLL for (int j = 0; j < kWidth; ++j) {
          const float updated = fmaf(widen(key[i]), widen(value[j]), states[i][j]);
          context[j] = fmaf(widen(query[i]), p.include_current ? updated : states[i][j], context[j]);
          state[j] = decay * updated;
        }
        new_state.write_vector(Vector<float>::rounded(state), i * row_step);
      }
    }
    write_context(p, context, {batch, row_slice * p.heads + head, 0, first_column});
  }

 private:
  template <int kCount> static INLINE void read_elements(Element (&elements)[kCount], Region<Element> row, int step) {
    const Element* element = row.corner;
    UNROLL for (int i = 0; i < kCount; ++i, element += step * row.column_stride)
      elements[i] = i * step < row.columns ? *element : Element{};
  }

  // Adds up the threads that share columns: within each warp, and then the warps.
  static INLINE void write_context(const Params& p, float (&context)[kWidth], Position at) {
    constexpr int kOutputWidth = Vector<Output>::kWidth;
    float* const partial = reinterpret_cast<float*>(shared_memory);
    KEEP_ROLLED for (int distance = p.lanes; distance < 32; distance *= 2) {
      UNROLL for (float& sum : context) sum += __shfl_xor_sync(~0u, sum, distance);
    }
    UNROLL for (int j = 0; j < kWidth; ++j) partial[threadIdx.x * kWidth + j] = context[j];
    __syncthreads();
    const int column = threadIdx.x * kOutputWidth;
    if (column >= p.lanes * kWidth) return;
    float sums[kOutputWidth] = {};
    UNROLL for (int first = 0; first < kThreads * kWidth; first += 32 * kWidth) {
      UNROLL for (int j = 0; j < kOutputWidth; ++j) sums[j] += partial[first + column + j];
    }
    p.context.from(at.moved(0, column)).write_vector(Vector<Output>::rounded(sums));
  }
};
