// Adds the pieces of sums that were split along K, in their order, and runs the epilogue.
#pragma once

#include "product/kernels/order.cuh"

template <class Config> struct SumPieces {
  using Count = typename Config::Count;
  static constexpr int kThreads = 128, kInFlight = 8;

  struct Params {
    Matrix<float> pieces;  // a batch for each matrix, and a head for each piece
    Matrix<typename Config::Element> result;
    typename Config::Steps epilogue;
    ElementOrder order;
    int piece_count;
  };

  static INLINE void run(const Params& p) {
    const Count number = Count(blockIdx.x) * kThreads + threadIdx.x;
    const Position at = p.order.locate(number);
    const float* piece = p.pieces.from({at.batch * p.order.heads + at.head, 0, at.row, at.column}).corner;
    ptx::follow_previous_kernel();
    if (number >= Count(p.order.elements)) return;
    float sum = 0.f;
    KEEP_ROLLED for (int left = p.piece_count; left > 0; left -= kInFlight) {
      float part = 0.f;
      UNROLL for (int i = 0; i < kInFlight; ++i, piece += p.pieces.head_stride) part += i < left ? *piece : 0.f;
      sum += part;
    }
    p.epilogue.write_one(p.result, at, sum);
  }
};
