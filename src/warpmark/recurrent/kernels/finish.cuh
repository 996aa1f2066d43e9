// Adds up partial results in a fixed order: two arrays and the decay's gradient in one launch.
#pragma once

#include "tiles/matrix.cuh"

template <class Config> struct Finish {
  using Part = typename Config::Part;
  using Element = typename Config::Element;
  static constexpr int kThreads = 256, kInFlight = 8, kWidth = Vector<Element>::kWidth;

  // total[batch, head] is the sum of parts[batch, i * heads + head] over i below count.
  struct ArraySum {
    Matrix<Part> parts;
    Matrix<Element> total;
    i64 vectors;
    Divisor row_vectors, rows, heads, runs;
    int count, blocks, run_blocks;
  };

  struct Params {
    ArraySum first, second;
    Matrix<float> decay_shares, grad_decay;
  };

  // The decay's blocks go first, as they take longest.
  static INLINE void run(const Params& p) {
    ptx::follow_previous_kernel();
    const int block = blockIdx.x - (gridDim.x - p.first.blocks - p.second.blocks);
    if (block < 0) sum_decay(p, blockIdx.x);
    else
      sum_array(block < p.first.blocks ? p.first : p.second, block < p.first.blocks ? block : block - p.first.blocks);
  }

  template <class Count> static INLINE Position position(const ArraySum& sum, Count vector) {
    FlatIndexOf<Count> flat{vector};
    const int column = flat.take(sum.row_vectors) * kWidth, row = flat.take(sum.rows), head = flat.take(sum.heads);
    return {int(flat.rest), head, row, column};
  }

  // Blocks work through `runs` sequences side by side. The parts of their first tokens were written last, and may
  // still be in L2.
  static INLINE void sum_array(const ArraySum& sum, u32 block) {
    FlatIndex flat{block};
    const int run = flat.take(sum.runs);
    const i64 vector = i64(run * sum.run_blocks + flat.rest) * kThreads + threadIdx.x;
    if (vector >= sum.vectors) return;
    const Position at = vector <= kLargestInt ? position<u32>(sum, vector) : position<u64>(sum, vector);
    float totals[kWidth] = {};
    UNROLL for (int column = 0; column < kWidth; column += Vector<Part>::kWidth) {
      // The parts of one vector, as the rows of a region.
      Region<Part> parts = sum.parts.from(at.moved(0, column));
      parts.row_stride = sum.heads * sum.parts.head_stride;
      KEEP_ROLLED for (parts.rows = sum.count; parts.rows > 0; parts.rows -= kInFlight) {
        Vector<Part> vectors[kInFlight];
        parts.template read_vectors<true>(vectors, 1);
        UNROLL for (const Vector<Part>& part : vectors) part.add_to(totals + column);
        parts.corner += kInFlight * parts.row_stride;
      }
    }
    sum.total.from(at).write_vector(Vector<Element>::rounded(totals));
  }

  static INLINE void sum_decay(const Params& p, int head) {
    const Region<float> shares = p.decay_shares.from({0, 0, 0, head});
    double sum = 0;
    UNROLL_BY(8) for (int row = threadIdx.x; row < shares.rows; row += kThreads) sum += *shares.at(row, 0);
    float* const warp_sums = reinterpret_cast<float*>(shared_memory);
    const float warp_sum = sum_over_warp(sum);
    if (lane_index() == 0) warp_sums[threadIdx.x / 32] = warp_sum;
    __syncthreads();
    const float total = sum_over_warp(lane_index() < kThreads / 32 ? warp_sums[lane_index()] : 0.f);
    if (threadIdx.x == 0) *p.grad_decay.from({0, head, 0, 0}).corner = total;
  }
};
