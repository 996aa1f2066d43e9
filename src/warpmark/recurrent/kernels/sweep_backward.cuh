// The gradients, in three sweeps that store no states. One launch runs any of them, with a head's blocks side by side
// so that they share their inputs in L2.
#pragma once

#include "recurrent/kernels/sweep.cuh"

template <class Config> struct SweepBackward {
  using Element = typename Config::Element;
  static constexpr int kThreads = SweepCrew<Config>::kThreads;

  // The jobs are for the query's, the key's and the value's gradient.
  struct Params {
    SweepJob<Element> jobs[3];
    Timeline timeline;
    int key_start, value_start;  // among the blocks of one head's segment
    Divisor blocks;
  };

  using LatentPass = SweepStages<Config, Config::kLatentPassDepth, Config::kLatentPassWidth, true, Config::kGradDecay,
                                 Refinement(Config::kRefinement)>;
  using ValuePass =
      SweepStages<Config, Config::kValuePassDepth, Config::kValuePassWidth, Config::kHasKey, false, Refinement::kNone>;
  static constexpr bool kOneShape =
      Config::kLatentPassDepth == Config::kValuePassDepth && Config::kLatentPassWidth == Config::kValuePassWidth;

  static INLINE void run(const Params& p) {
    FlatIndex unit{blockIdx.x};
    const int block = unit.take(p.blocks), job = (block >= p.key_start) + (block >= p.value_start);
    const int slice = block - (job == 0 ? 0 : job == 1 ? p.key_start : p.value_start);
    if (kOneShape || job < 2) sweep(LatentPass(p.jobs[job], p.timeline, unit, slice));
    else if constexpr (!kOneShape) sweep(ValuePass(p.jobs[2], p.timeline, unit, slice));
  }
};
