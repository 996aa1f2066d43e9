// The context of a narrow state, in one sweep.
#pragma once

#include "recurrent/kernels/sweep.cuh"

template <class Config> struct SweepForward {
  using Element = typename Config::Element;
  static constexpr int kThreads = kSweepThreads;

  struct Params {
    TiledMatrix<Element> query, key, value, context;
    Timeline timeline;
    SweepJob job;
    int include_current;
  };

  struct ContextPass : Config {
    static constexpr bool kReverse = false, kKeysAreQueries = !Config::kHasKey, kPartnerIsValues = true;
    static constexpr DecayTerms kDecayTerms = DecayTerms::kNone;
  };

  static INLINE void run(const Params& p) {
    FlatIndex unit{blockIdx.x};
    const int slice = unit.take(p.job.blocks());
    Sweep<ContextPass>({p.query, p.key, p.value, p.value, p.context, p.job.leaving}, p.job, p.timeline, unit, slice)
        .run(p.include_current);
  }
};
