// What the backward passes need beforehand. The first blocks find the rows' deltas, and the rest zero cache slots.
#pragma once

#include "tiles/matrix.cuh"

// Each row's delta: the product of its output and that output's gradient, less the gradient of its lse.
template <class Element> struct RowDeltas {
  static constexpr int kLanes = 8, kInFlight = 2, kWidth = Vector<Element>::kWidth;

  Matrix<Element> output, grad_output;
  Matrix<float> grad_lse, deltas;
  i64 rows;
  int heads;

  INLINE void find(i64 thread) const {
    const i64 index = thread / kLanes, row = lesser(index, rows - 1), matrix = row / deltas.rows;
    const Position at{int(matrix / heads), int(matrix % heads), int(row - matrix * deltas.rows), 0};
    ptx::follow_previous_kernel();
    float sum = 0.f;
    UNROLL_BY(kInFlight) for (int column = threadIdx.x % kLanes * kWidth; column < output.columns;
                             column += kLanes * kWidth) {
      sum += output.from(at.moved(0, column)).read_vector().dot(grad_output.from(at.moved(0, column)).read_vector());
    }
    UNROLL for (int distance = 1; distance < kLanes; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (index < rows && threadIdx.x % kLanes == 0) *deltas.from(at).corner = sum - grad_lse.from(at).read(0, 0);
  }
};

// The slots of the caches' gradients that no tile of the key pass owns. A warp takes a run of one page's slots.
template <class Element> struct UnownedSlots {
  struct Cache {
    Matrix<Element> gradient;
    Divisor row_vectors;
    int slot_vectors;
  };

  Cache caches[2];
  Matrix<int> owned_slots;  // for each page, how many of its first slots have an owner
  Divisor page_runs;
  int run_slots;

  INLINE void zero(FlatIndex warp) const {
    const int first = warp.take(page_runs) * run_slots, page = warp.rest;
    ptx::follow_previous_kernel();
    if (page >= owned_slots.rows) return;
    const int begin = greater(first, owned_slots.data[page]);
    KEEP_ROLLED for (const Cache& cache : caches) {
      KEEP_ROLLED for (int slot = begin; slot - first < run_slots && slot < cache.gradient.rows; ++slot) {
        KEEP_ROLLED for (u32 vector = lane_index(); vector < cache.slot_vectors; vector += 32) {
          FlatIndex flat{vector};
          const int column = flat.take(cache.row_vectors) * Vector<Element>::kWidth;
          cache.gradient.from({page, int(flat.rest), slot, column}).write_vector({});
        }
      }
    }
  }
};

template <class Config> struct PrepareGradients {
  static constexpr int kThreads = 256;

  struct Params {
    RowDeltas<typename Config::Element> deltas;
    UnownedSlots<typename Config::Element> unowned;
    Matrix<int> counters;  // the passes' queues and arrivals, which start at zero
    int delta_blocks;
  };

  static INLINE void run(const Params& p) {
    if (blockIdx.x < p.delta_blocks) p.deltas.find(i64(blockIdx.x) * kThreads + threadIdx.x);
    else p.unowned.zero({(blockIdx.x - p.delta_blocks) * (kThreads / 32) + threadIdx.x / 32});
    if (blockIdx.x > 0) return;
    KEEP_ROLLED for (int index = threadIdx.x; index < p.counters.columns; index += kThreads) p.counters.data[index] = 0;
  }
};
