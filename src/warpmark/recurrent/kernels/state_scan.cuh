// Carries a state of any size through time without forming outputs. A block takes 128 of its rows.
#pragma once

#include "recurrent/kernels/state.cuh"
#include "tiles/load.cuh"
#include "tiles/store.cuh"

template <class Config> struct StateScan {
  using Element = typename Config::Element;
  using Stored = typename Config::Stored;
  using Format = FullRange<Element>;
  static constexpr int kThreads = 3 * kWarpgroupThreads, kDepth = Config::kDepth, kWidth = 2 * kTileRows;

  struct Params {
    TiledMatrix<Element> keys, values;
    TiledMatrix<Stored> snapshots;  // the state that enters each block of tokens, along the head dimension
    Timeline timeline;
    Matrix<float> entering, leaving;
    Divisor depth_slices, width_slices, block_chunks;
    int blocks, reverse;
  };

  using KeyTile = SharedTile<Format, kChunk, kDepth>;
  using ValueTile = SharedTile<Format, kChunk, kWidth>;
  using Writer = TileWriter<Stored, 2>;
  static constexpr int kStages = lesser(
      8, (Config::kSharedBytes - SharedArena::kSmallBytes - Writer::kBytes) / (KeyTile::kBytes + ValueTile::kBytes));
  static constexpr int kLoaderRegisters = Format::kParts == 1 ? 56 : 88;
  static_assert(kStages >= 1);

  static INLINE void run(const Params& p) {
    FlatIndex flat{blockIdx.x};
    const int first_width = flat.take(p.width_slices) * kWidth, first_depth = flat.take(p.depth_slices) * kDepth;
    const Segment segment(p.timeline, flat, p.reverse);
    SharedArena arena;
    ChunkPowers& powers = *arena.take_small<ChunkPowers>();
    const FollowingRing<KeyTile, kStages> keys(arena, kLoaderWarps<Format>, 2);
    const Ring<ValueTile, kStages> values(arena, kLoaderWarps<Format>, 2);
    Writer writer(arena);
    begin_work();

    // Nobody reads what the last block adds, unless the state leaves.
    const int block_chunks = p.block_chunks;
    const int unread =
        p.reverse ? lesser(block_chunks, segment.chunks) : FlatIndex{segment.chunks - 1u}.take(p.block_chunks) + 1;
    const int turns = segment.chunks - (p.leaving.exists() ? 0 : unread);

    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      ptx::set_register_count<kLoaderRegisters>();
      if (is_idle_loader<Format>()) return;
      KEEP_ROLLED for (int turn = 0; turn < turns; ++turn) {
        if (turn + 1 < turns) {
          prefetch<KeyTile>(p.keys, segment.tokens(turn + 1, first_depth));
          prefetch<ValueTile>(p.values, segment.tokens(turn + 1, first_width));
        }
        const Vacancy stage = values.vacancy(turn);
        start_load(values[turn], p.values, segment.tokens(turn, first_width), stage);
        start_load(keys[turn], p.keys, segment.tokens(turn, first_depth), stage);
        stage.publish();
      }
    } else {
      ptx::set_register_count<(504 - kLoaderRegisters) / 2>();
      const int first_row = (warpgroup - 1) * kTileRows;
      const Position position = segment.state(first_width + first_row, first_depth);
      Accumulator<kDepth> state;
      state.read(p.entering, position);
      if (warpgroup == 1) powers.fill(decay_of(p.timeline.decay, segment.head), p.reverse, false);
      ptx::sync_threads(1, 2 * kWarpgroupThreads);

      KEEP_ROLLED for (int turn = 0; turn < segment.chunks;) {
        const int block = p.block_chunks.divide(segment.chunk(turn).first / kChunk);
        if (p.snapshots.matrix.exists()) {
          writer.write(p.snapshots, {segment.batch, segment.head * p.blocks + block, position.row, position.column},
                       state);
        }
        if (turn == turns) break;
        const int end = p.reverse ? segment.chunks - (block * block_chunks - segment.first / kChunk)
                                 : lesser(turn + block_chunks, segment.chunks);
        KEEP_ROLLED for (; turn < end; ++turn) {
          values.wait_until_full(turn);
          start_state_update<Config::kRefined>(state, keys, values[turn], first_row, powers, segment, turn);
          finish_products(state);
          values.release(turn);
        }
      }
      state.write(p.leaving, position);
      writer.finish();
    }
  }
};
