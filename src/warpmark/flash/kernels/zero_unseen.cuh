// Zeroes the slots of a cache's gradient that no tile of the key pass owns. A warp takes a page.
#pragma once

#include "tiles/matrix.cuh"

template <class Config> struct ZeroUnseen {
  using Element = typename Config::Element;
  static constexpr int kThreads = 256, kWidth = Vector<Element>::kWidth;

  struct Params {
    Matrix<Element> gradient;
    Matrix<int> owned_slots;  // for each page, how many of its first slots have an owner
    Divisor row_vectors;
    int slot_vectors, pages;
  };

  static INLINE void run(const Params& p) {
    const int page = blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
    ptx::follow_previous_kernel();
    if (page >= p.pages) return;
    KEEP_ROLLED for (int slot = p.owned_slots.data[page]; slot < p.gradient.rows; ++slot) {
      for (u32 vector = lane_index(); vector < p.slot_vectors; vector += 32) {
        FlatIndex flat{vector};
        const int column = flat.take(p.row_vectors) * kWidth;
        p.gradient.from({page, int(flat.rest), slot, column}).write_vector({});
      }
    }
  }
};
