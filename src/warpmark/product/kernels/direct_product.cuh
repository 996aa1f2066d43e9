// Products too small to fill a tile, in ordinary arithmetic. A few neighbouring lanes share each element's sum.
#pragma once

#include "product/kernels/order.cuh"

template <class Config> struct DirectProduct {
  using Element = typename Config::Element;
  using Count = typename Config::Count;
  static constexpr int kThreads = 128, kInFlight = 8;

  struct Params {
    Matrix<Element> a, b, result;
    typename Config::Steps epilogue;
    ElementOrder order;
    int log2_lanes;
  };

  static INLINE void run(const Params& p) {
    const Count number = (Count(blockIdx.x) * kThreads + threadIdx.x) >> p.log2_lanes;
    const int lanes = 1 << p.log2_lanes, first = threadIdx.x & (lanes - 1);
    const bool exists = number < Count(p.order.elements);
    const Position at = p.order.locate(number);
    const Element* a = p.a.from({at.batch, at.head, at.row, first}).corner;
    const Element* b = p.b.from({at.batch, at.head, first, at.column}).corner;
    const i64 a_step = lanes * p.a.column_stride, b_step = lanes * p.b.row_stride;
    ptx::follow_previous_kernel();
    float sum = 0.f;
    KEEP_ROLLED for (int left = exists ? p.a.columns - first : 0; left > 0; left -= kInFlight * lanes) {
      Element factors[2][kInFlight] = {};
      UNROLL for (int i = 0; i < kInFlight; ++i, a += a_step, b += b_step) {
        if (i * lanes < left) factors[0][i] = *a, factors[1][i] = *b;
      }
      float part = 0.f;
      UNROLL for (int i = 0; i < kInFlight; ++i) part = fmaf(widen(factors[0][i]), widen(factors[1][i]), part);
      sum += part;
    }
    KEEP_ROLLED for (int distance = lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (exists && first == 0) p.epilogue.write_one(p.result, at, sum);
  }
};
