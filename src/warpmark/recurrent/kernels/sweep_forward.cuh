// The context, in one sweep.
#pragma once

#include "recurrent/kernels/sweep.cuh"

template <class Config> struct SweepForward {
  using Element = typename Config::Element;
  static constexpr int kThreads = SweepCrew<Config>::kThreads;

  struct Params {
    SweepJob<Element> job;
    Timeline timeline;
    Divisor blocks;  // of one head's segment
  };

  using Pass = SweepStages<Config, Config::kDepth, Config::kWidth, Config::kHasKey, false, Refinement::kNone>;

  static INLINE void run(const Params& p) {
    FlatIndex unit{blockIdx.x};
    const int slice = unit.take(p.blocks);
    sweep(Pass(p.job, p.timeline, unit, slice));
  }
};
