// The context of a narrow state, in one sweep.
#pragma once

#include "recurrent/kernels/sweep.cuh"

template <class Config> struct SweepForward {
  using Element = typename Config::Element;
  static constexpr int kThreads = kSweepThreads;

  struct Params {
    SweepJob<Element> job;
    Timeline timeline;
    Divisor blocks;  // of one head's segment
  };

  static INLINE void run(const Params& p) {
    FlatIndex unit{blockIdx.x};
    const int slice = unit.take(p.blocks);
    Sweep<Element, Config::kDepth, Config::kWidth, Config::kHasKey, false, false, false, Config::kSharedBytes>(
        p.job, p.timeline, unit, slice)
        .run();
  }
};
