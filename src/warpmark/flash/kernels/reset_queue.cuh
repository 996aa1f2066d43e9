// Zeroes the ticket counter. Unlike a memset, a kernel lets the next launch overlap it.
#pragma once

#include "tiles/matrix.cuh"

template <class Config> struct ResetQueue {
  static constexpr int kThreads = 32;

  struct Params {
    Matrix<int> queue;
  };

  static INLINE void run(const Params& p) {
    ptx::follow_previous_kernel();
    if (threadIdx.x == 0) *p.queue.data = 0;
  }
};
