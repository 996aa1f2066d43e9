// The decay's gradient through the factor that carries the state past each block of tokens: that factor's slope
// times the product of the state before the block and the state's gradient after it.
#pragma once

#include "recurrent/kernels/blocks.cuh"

template <class Config> struct BlockCarryTerm {
  using Element = typename Config::Element;
  static constexpr int kThreads = kWarpgroupThreads, kRows = Config::kRows, kInFlight = 4;

  struct Params {
    StoredTiles<Element> states, adjoints;
    BlockGrid grid;  // a tile is kRows rows of a square with one unit
    Divisor column_tiles;
  };

  static INLINE void run(const Params& p) {
    constexpr int kWidth = Vector<Element>::kWidth, kRowStep = kThreads * kWidth / kUnitSide;
    const TilePlace place(p.grid, blockIdx.x);
    FlatIndex tile{u32(place.within_block)};
    const int column = tile.take(p.column_tiles) * kUnitSide;
    const Position corner{place.batch, place.snapshot, int(tile.rest) * kRows, column};
    const Position at = corner.moved(threadIdx.x * kWidth / kUnitSide, threadIdx.x * kWidth % kUnitSide);
    ptx::follow_previous_kernel();

    float sum = 0.f;
    KEEP_ROLLED for (int row = 0; row < kRows; row += kInFlight * kRowStep) {
      Vector<Element> states[kInFlight], adjoints[kInFlight];
      p.states.values.from(at.moved(row, 0)).read_vectors(states, kRowStep);
      p.adjoints.values.from(at.moved(row, 0)).read_vectors(adjoints, kRowStep);
      UNROLL for (int i = 0; i < kInFlight; ++i) sum += states[i].dot(adjoints[i]);
    }
    const Power carry(decay_of(p.grid.decay, place.head), place.block_length);
    const float share = carry.slope * p.states.unit_at(corner) * p.adjoints.unit_at(corner) * sum;
    write_decay_share(p.grid.decay_shares, place.among_heads_tiles * kWarpgroupWarps, place.head, share);
  }
};
