// The sums of a light tile in shared memory, where its layers of warps meet and from where whole rows are written.
#pragma once

#include "product/kernels/plain_sums.cuh"

template <class Config, int kLayers> struct alignas(16) GatheredSums {
  using Result = ResultOf<Config>;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns, kThreads = kWarpgroupThreads;

  float sums[kLayers][kRows][kColumns + 8];  // padded against bank conflicts
  float largest_operands[kWarpgroupWarps];

  // A warp's 16 rows.
  template <int kWidth> INLINE void put(int layer, int row, int column, const Accumulator<kWidth>& source) {
    UNROLL for (int i = 0; i < source.kCount; i += 2) {
      float* const line = sums[layer][row + lane_index() / 4 + row_offset(i)];
      *reinterpret_cast<float2*>(line + column + thread_column() + column_offset(i)) = {source[i], source[i + 1]};
    }
  }

  INLINE float total(int row, int column) const {
    float sum = sums[0][row][column];
    UNROLL for (int layer = 1; layer < kLayers; ++layer) sum += sums[layer][row][column];
    return sum;
  }

  // Forms those float32 sums again that are not finite, or so small that the bits lost in cutting could count.
  INLINE void repair(const Item& item, const Matrix<float>& left, const Matrix<float>& right, float largest_seen) {
    largest_operands[warp_in_group()] = __uint_as_float(ptx::greatest_in_warp(__float_as_uint(largest_seen)));
    __syncthreads();
    float least_allowed = 0.f;
    UNROLL for (float largest : largest_operands) least_allowed = fmaxf(least_allowed, largest * 0x1p-90f);
    const int column = threadIdx.x % kColumns;
    KEEP_ROLLED for (int row = threadIdx.x / kColumns; row < kRows; row += kThreads / kColumns) {
      const float size = fabsf(total(row, column));
      if (size > least_allowed && size <= kLargestFloat) continue;
      const Region<float> a = item.vectors<Config::kTransposedA>(left, item.at.row + row);
      const Region<float> b = item.vectors<Config::kTransposedB>(right, item.at.column + column);
      if (a.rows <= 0 || b.rows <= 0) continue;
      UNROLL for (auto& layer : sums) layer[row][column] = 0.f;
      const int terms = lesser(a.columns, item.slabs * kPanel);
      sums[0][row][column] = plain_sum<4>(a.corner, a.column_stride, b.corner, b.column_stride, terms);
    }
    __syncthreads();
  }

  // A thread takes a vector, or else an element from each of several rows.
  INLINE void write(const Item& item, const typename Config::Steps& epilogue, const Matrix<Result>& result) const {
    constexpr int kWidth = Config::kResultHasVectors ? Vector<Result>::kWidth : 1;
    constexpr int kRowStep = kThreads * kWidth / kColumns, kInFlight = kWidth > 1 ? 1 : lesser(4, kRows / kRowStep);
    const int first = threadIdx.x * kWidth / kColumns, column = threadIdx.x * kWidth % kColumns;
    const Position at = item.target<Config>().moved(first, column);
    const Region<Result> region = result.from(at);
    const int rows = region.columns > 0 ? lesser(region.rows, kRows - first) : 0;
    Result* target = region.corner;
    KEEP_ROLLED for (int row = 0; row < rows; row += kInFlight * kRowStep) {
      float values[kInFlight][kWidth];
      UNROLL for (int i = 0; i < kInFlight * kWidth; ++i) {
        const int below = row + i / kWidth * kRowStep, beside = i % kWidth;
        const float sum = total(first + below, column + beside);
        values[i / kWidth][beside] = epilogue.apply(at.moved(lesser(below, rows - 1), beside), sum);
      }
      UNROLL for (int i = 0; i < kInFlight; ++i, target += kRowStep * region.row_stride) {
        if constexpr (kWidth > 1) ptx::store_global(target, Vector<Result>::rounded(values[i]).words);
        else if (row + i * kRowStep < rows) write_rounded(target, values[i][0]);
      }
    }
  }
};
