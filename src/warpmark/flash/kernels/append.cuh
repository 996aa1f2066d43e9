// Copies new rows into their slots of a paged cache, a vector for each thread.
#pragma once

#include "tiles/matrix.cuh"

template <class Config> struct Append {
  using Element = typename Config::Element;
  static constexpr int kThreads = 256;

  struct Params {
    Matrix<Element> rows, cache;
    Matrix<int> targets;  // each row's page and slot; page -1 skips the row
    i64 vectors;
    int heads, head_vectors;
  };

  static INLINE void run(const Params& p) {
    ptx::follow_previous_kernel();
    const i64 vector = i64(blockIdx.x) * kThreads + threadIdx.x;
    if (vector >= p.vectors) return;
    const i64 head_row = vector / p.head_vectors, row = head_row / p.heads;
    const int head = head_row - row * p.heads, column = (vector - head_row * p.head_vectors) * Vector<Element>::kWidth;
    const int page = p.targets.data[2 * row], slot = p.targets.data[2 * row + 1];
    const Vector<Element> values = p.rows.from({0, head, int(row), column}).read_vector();
    if (page >= 0) p.cache.from({page, head, slot, column}).write_vector(values);
  }
};
