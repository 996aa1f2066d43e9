// Adds the pieces of sums that were split along K, in a fixed order, and runs the epilogue. Where the pieces are many
// and the elements few, several groups of a block's threads share them.
#pragma once

#include "product/kernels/order.cuh"

template <class Config> struct SumPieces {
  using Count = typename Config::Count;
  static constexpr int kThreads = 256, kInFlight = 8;

  struct Params {
    Matrix<float> pieces;  // a batch for each matrix, and a head for each piece
    Matrix<typename Config::Element> result;
    typename Config::Steps epilogue;
    ElementOrder order;
    int piece_count, log2_group_threads;
  };

  static INLINE void run(const Params& p) {
    const int width = 1 << p.log2_group_threads;
    const int group = threadIdx.x >> p.log2_group_threads, groups = kThreads >> p.log2_group_threads;
    const Count number = Count(blockIdx.x) * width + threadIdx.x - group * width;
    const bool exists = number < Count(p.order.elements);
    const Item item = p.order.locate(number, 0);
    const float* piece = p.pieces.from(item.piece_at).corner + group * p.pieces.head_stride;
    ptx::follow_previous_kernel();
    float sum = 0.f;
    KEEP_ROLLED for (int left = exists ? p.piece_count - group : 0; left > 0; left -= kInFlight * groups) {
      float part = 0.f;
      UNROLL for (int i = 0; i < kInFlight; ++i, piece += groups * p.pieces.head_stride)
        part += i * groups < left ? *piece : 0.f;
      sum += part;
    }
    if (groups > 1) {
      float* const sums = reinterpret_cast<float*>(shared_memory) + threadIdx.x;
      *sums = sum;
      __syncthreads();
      if (group > 0) return;
      UNROLL_BY(4) for (int other = width; other < kThreads; other += width) sum += sums[other];
    }
    if (exists) p.epilogue.write_one(p.result, item.at, sum);
  }
};
