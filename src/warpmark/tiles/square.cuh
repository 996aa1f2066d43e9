// Takes 64x64 elements at any strides through shared memory, so that a block can read them along one direction and
// use them along the other.
#pragma once

#include "tiles/matrix.cuh"

constexpr int kSquareSide = 64, kSquareThreads = 256;
using SharedSquare = float[kSquareSide][kSquareSide + 1];  // padded against bank conflicts

// A thread's share of a square. Making one starts its reads. What lies outside the matrix arrives as zeros.
template <class Element> struct SquareShare {
  static constexpr int kLineStep = kSquareThreads / kSquareSide, kCount = kSquareSide / kLineStep;

  const bool is_by_columns;
  Element values[kCount];

  static INLINE int first_line() { return threadIdx.x / kSquareSide; }
  static INLINE int place_in_line() { return threadIdx.x % kSquareSide; }

  INLINE explicit SquareShare(Region<Element> region)
      : is_by_columns(region.row_stride && llabs(region.row_stride) < llabs(region.column_stride)) {
    if (is_by_columns) region = region.transposed();
    const int lines = place_in_line() < region.columns ? region.rows - first_line() : 0;
    const Element* element = region.at(first_line(), place_in_line());
    UNROLL for (int i = 0; i < kCount; ++i, element += kLineStep * region.row_stride)
      values[i] = i * kLineStep < lines ? *element : Element{};
  }

  INLINE void store(SharedSquare& square) const {
    const int line = first_line(), place = place_in_line();
    float* const first = is_by_columns ? &square[place][line] : &square[line][place];
    const int step = kLineStep * (is_by_columns ? 1 : kSquareSide + 1);
    UNROLL for (int i = 0; i < kCount; ++i) first[i * step] = widen(values[i]);
  }
};
