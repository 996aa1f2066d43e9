// Products in ordinary float32 arithmetic, read straight from global memory.
#pragma once

#include "product/kernels/order.cuh"

// One thread's sum. Adding in stretches keeps the rounding error of a long one small.
template <int kInFlight, class Element>
INLINE float plain_sum(const Element* a, i64 a_step, const Element* b, i64 b_step, int terms) {
  float sum = 0.f;
  KEEP_ROLLED while (terms > 0) {
    float stretch = 0.f;
    KEEP_ROLLED for (const int end = greater(terms - kPanel, 0); terms > end; terms -= kInFlight) {
      Element factors[2][kInFlight] = {};
      UNROLL for (int i = 0; i < kInFlight; ++i, a += a_step, b += b_step) {
        if (i < terms) factors[0][i] = *a, factors[1][i] = *b;
      }
      UNROLL for (int i = 0; i < kInFlight; ++i) stretch = fmaf(widen(factors[0][i]), widen(factors[1][i]), stretch);
    }
    sum += stretch;
  }
  return sum;
}

// A warp's rows of an item, likewise slab by slab.
template <bool kTransposedA = false, bool kTransposedB = false, int kColumns, class Source>
INLINE void form_plain_sums(Accumulator<kColumns>& sums, const Item& item, int first_row, const Source& left,
                            const Source& right) {
  constexpr int kInFlight = 4, kHeld = kColumns / 32;
  const Region<float> rows = item.vectors<kTransposedA>(left, item.at.row + first_row + thread_row());
  const Region<float> columns = item.vectors<kTransposedB>(right, item.at.column + lane_index());
  sums.clear();
  KEEP_ROLLED for (int slab = 0; slab < item.slabs; ++slab) {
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
