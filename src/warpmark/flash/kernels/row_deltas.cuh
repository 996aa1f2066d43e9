// Each row's delta: the product of its output and that output's gradient, less the gradient of its lse.
#pragma once

#include "tiles/matrix.cuh"

template <class Config> struct RowDeltas {
  using Element = typename Config::Element;
  static constexpr int kThreads = 256, kLanes = 8, kInFlight = 2, kWidth = Vector<Element>::kWidth;

  struct Params {
    Matrix<Element> output, grad_output;
    Matrix<float> grad_lse, deltas;
    i64 rows;
    int heads;
  };

  static INLINE void run(const Params& p) {
    const i64 index = (i64(blockIdx.x) * kThreads + threadIdx.x) / kLanes, row = lesser(index, p.rows - 1),
              matrix = row / p.deltas.rows;
    const Position at{int(matrix / p.heads), int(matrix % p.heads), int(row - matrix * p.deltas.rows), 0};
    ptx::follow_previous_kernel();
    float sum = 0.f;
    UNROLL_BY(kInFlight) for (int column = threadIdx.x % kLanes * kWidth; column < p.output.columns;
                             column += kLanes * kWidth) {
      sum +=
          p.output.from(at.moved(0, column)).read_vector().dot(p.grad_output.from(at.moved(0, column)).read_vector());
    }
    UNROLL for (int distance = 1; distance < kLanes; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (index < p.rows && threadIdx.x % kLanes == 0) *p.deltas.from(at).corner = sum - p.grad_lse.from(at).read(0, 0);
  }
};
