// The gradients of a narrow state, in three sweeps that store no states. One launch runs any of them, with
// a head's blocks side by side so that they share their inputs in L2.
#pragma once

#include "recurrent/kernels/sweep.cuh"

template <class Config> struct SweepBackward {
  using Element = typename Config::Element;
  static constexpr int kThreads = kSweepThreads;

  struct Params {
    TiledMatrix<Element> query, key, value, grad_context, grad_query, grad_key, grad_value;
    Timeline timeline;
    SweepJob query_job, key_job, value_job;
    int include_current;
  };

  // The query's and the key's gradient contract over the value's columns.
  struct LatentPass : Config {
    static constexpr int kDepth = Config::kLatentPassDepth, kWidth = Config::kLatentPassWidth;
    static constexpr bool kKeysAreQueries = false, kPartnerIsValues = !Config::kHasKey;
  };
  struct QueryPass : LatentPass {
    static constexpr bool kReverse = false;
    static constexpr DecayTerms kDecayTerms = Config::kGradDecay ? DecayTerms::kWithCarry : DecayTerms::kNone;
  };
  struct KeyPass : LatentPass {
    static constexpr bool kReverse = true;
    static constexpr DecayTerms kDecayTerms = Config::kGradDecay ? DecayTerms::kWithScores : DecayTerms::kNone;
  };
  struct ValuePass : Config {
    static constexpr int kDepth = Config::kValuePassDepth, kWidth = Config::kValuePassWidth;
    static constexpr bool kReverse = true, kKeysAreQueries = !Config::kHasKey, kPartnerIsValues = true;
    static constexpr DecayTerms kDecayTerms = DecayTerms::kNone;
  };

  static INLINE void run(const Params& p) {
    const int key_start = p.query_job.blocks(), value_start = key_start + p.key_job.blocks();
    FlatIndex unit{blockIdx.x};
    const int block = unit.take(value_start + p.value_job.blocks());
    const Matrix<float>& adjoint = p.key_job.entering;
    if (block < key_start) {
      Sweep<QueryPass>({p.grad_context, p.value, p.key, p.query, p.grad_query, adjoint}, p.query_job, p.timeline, unit, block)
          .run(p.include_current);
    } else if (block < value_start) {
      Sweep<KeyPass>({p.value, p.grad_context, p.query, p.key, p.grad_key, adjoint}, p.key_job, p.timeline, unit, block - key_start)
          .run(p.include_current);
    } else {
      Sweep<ValuePass>({p.key, p.query, p.grad_context, p.grad_context, p.grad_value, adjoint}, p.value_job, p.timeline, unit,
                       block - value_start).run(p.include_current);
    }
  }
};
