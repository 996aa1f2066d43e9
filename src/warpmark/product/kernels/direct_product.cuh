// Products too small to fill a tile, in ordinary arithmetic. A few neighbouring lanes share each element's sum.
#pragma once

#include "product/kernels/order.cuh"
#include "product/kernels/plain_sums.cuh"

template <class Config> struct DirectProduct {
  using Element = typename Config::Element;
  using Count = typename Config::Count;
  static constexpr int kThreads = 128, kInFlight = 8;

  struct Params {
    Matrix<Element> a, b;
    Matrix<ResultOf<Config>> result;
    typename Config::Steps epilogue;
    ElementOrder order;
    int log2_lanes, piece_slabs;
  };

  static INLINE void run(const Params& p) {
    const Count number = (Count(blockIdx.x) * kThreads + threadIdx.x) >> p.log2_lanes;
    const int lanes = 1 << p.log2_lanes, lane = threadIdx.x & (lanes - 1);
    const bool exists = number < Count(p.order.elements);
    const Item item = p.order.locate(number, p.piece_slabs);
    const Element* a = p.a.from(item.place(item.at.row, item.first_depth + lane)).corner;
    const Element* b = p.b.from(item.place(item.first_depth + lane, item.at.column)).corner;
    const int depth = lesser(p.a.columns - item.first_depth, item.slabs * kPanel);
    const int terms = exists ? (depth - lane + lanes - 1) >> p.log2_lanes : 0;
    ptx::follow_previous_kernel();
    float sum = plain_sum<kInFlight>(a, lanes * p.a.column_stride, b, lanes * p.b.row_stride, terms);
    KEEP_ROLLED for (int distance = lanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (exists && lane == 0) p.epilogue.write_one(p.result, item.template target<Config>(), sum);
  }
};
