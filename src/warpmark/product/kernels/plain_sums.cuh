// A warp's rows of a product in ordinary float32 arithmetic, read straight from global memory.
#pragma once

#include "tiles/product_stream.cuh"

// A factor from `vector` on, with its vectors as rows.
template <bool kTransposed> INLINE Region<float> vectors_of(Factor<float, kTransposed> factor, int vector) {
  const Position at = kTransposed ? factor.at.moved(0, vector) : factor.at.moved(vector, 0);
  const Region<float> region = factor.source.from(at);
  if (!kTransposed) return region;
  return {region.corner, region.column_stride, region.row_stride, region.columns, region.rows, false};
}

// Each slab is summed on its own first, which keeps the rounding error of a long sum small.
template <int kColumns, class Left, class Right>
INLINE void form_plain_sums(Accumulator<kColumns>& sums, int first_row, Left left, Right right, int slabs) {
  constexpr int kInFlight = 4, kHeld = kColumns / 32;
  const Region<float> rows = vectors_of(left, first_row + thread_row()), columns = vectors_of(right, lane_index());
  sums.clear();
  KEEP_ROLLED for (int slab = 0; slab < slabs; ++slab) {
    Accumulator<kColumns> part;
    part.clear();
    KEEP_ROLLED for (int depth = slab * kPanel; depth < (slab + 1) * kPanel; depth += kInFlight) {
      float a[kInFlight][2], b[kInFlight][kHeld];
      UNROLL for (int step = 0; step < kInFlight; ++step) {
        UNROLL for (int half = 0; half < 2; ++half) a[step][half] = rows.read(8 * half, depth + step);
        UNROLL for (int held = 0; held < kHeld; ++held) b[step][held] = columns.read(32 * held, depth + step);
      }
      UNROLL for (int step = 0; step < kInFlight; ++step) {
        UNROLL for (int i = 0; i < part.kCount; ++i) {
          if (row_half(i)) continue;
          const int holder = thread_column() + column_offset(i) % 32;
          const float factor = __shfl_sync(~0u, b[step][column_offset(i) / 32], holder);
          part[i] = fmaf(a[step][0], factor, part[i]);
          part[i + 2] = fmaf(a[step][1], factor, part[i + 2]);
        }
      }
    }
    UNROLL for (int i = 0; i < sums.kCount; ++i) sums[i] += part[i];
  }
}
