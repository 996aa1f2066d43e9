// The decay's gradient through the factor that carries the state past each block of tokens: that factor's slope
// times the product of the state before the block and the state's gradient after it.
#pragma once

#include "recurrent/kernels/blocks.cuh"

template <class Config> struct BlockCarryTerm {
  using Stored = typename Config::Stored;
  static constexpr int kThreads = kWarpgroupThreads, kRows = Config::kRows, kInFlight = 4;

  struct Params {
    Matrix<Stored> states, adjoints;
    BlockGrid grid;  // a tile is kRows rows of one snapshot
  };

  static INLINE void run(const Params& p) {
    constexpr int kWidth = Vector<Stored>::kWidth;
    static_assert(kRows == kWarpgroupWarps * kInFlight);
    const TilePlace place(p.grid, blockIdx.x);
    const int row = place.within_block * kRows + warp_in_group() * kInFlight, snapshot = place.snapshot;
    ptx::follow_previous_kernel();

    float sum = 0.f;
    KEEP_ROLLED for (int column = lane_index() * kWidth; column < p.states.columns; column += 32 * kWidth) {
      Vector<Stored> states[kInFlight], adjoints[kInFlight];
      p.states.from({place.batch, snapshot, row, column}).read_vectors(states, 1);
      p.adjoints.from({place.batch, snapshot, row, column}).read_vectors(adjoints, 1);
      UNROLL for (int i = 0; i < kInFlight; ++i) sum += states[i].dot(adjoints[i]);
    }
    const Power carry(decay_of(p.grid.decay, place.head), place.block_length);
    const int first = (place.batch * p.grid.tiles_per_head + place.within_head) * kWarpgroupWarps;
    write_decay_share(p.grid.decay_shares, first, place.head, sum * float(carry.slope));
  }
};
