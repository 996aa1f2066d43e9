// Carries a state of any size through time without forming outputs. A block takes 64 or 128 of its rows.
#pragma once

#include "recurrent/kernels/state.cuh"

template <class Config> struct StateScan {
  using Element = typename Config::Element;
  using Format = OperandFormat<Element>;
  static constexpr int kDepth = Config::kDepth, kBands = Config::kBands, kWidth = kBands * kTileRows;
  using Team = Crew<Element, kBands, Config::kResidentBlocks>;
  static constexpr int kThreads = Team::kThreads;
  static constexpr bool kSplits = Format::kParts > 1;

  struct Params {
    TiledMatrix<Element> keys, values;
    StoredTiles<Element> snapshots;  // the state that enters each block of tokens, along the head dimension
    Timeline timeline;
    Matrix<float> entering, leaving;
    Divisor depth_slices, width_slices, block_chunks;
    int first_segment, end_segment;  // the others are left out
    int blocks, reverse;
  };

  // float32 values are split only once they have their weights.
  using KeyTile = SharedTile<Format, kChunk, whole_panels(kDepth)>;
  using ValueTile = typename Choose<kSplits, FloatTile<kChunk, kWidth>, SharedTile<Format, kChunk, kWidth>>::Type;
  using Writer = typename Choose<kBands == 2, StoredTileWriter<Element, 2>, Nothing>::Type;  // snapshots need both
  static constexpr int kRingBytes = Config::kSharedBytes - SharedArena::kSmallBytes - Writer::kBytes;
  static constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes;
  static constexpr int kStages = lesser(kSplits ? 3 : 8, (kRingBytes - kSplits * kFewestSlotBytes) / kStageBytes);
  static_assert(kStages >= 1);

  const Params& p;
  const int first_width, first_depth;
  const Segment segment;
  SharedArena arena;
  ChunkPowers& powers;
  const typename Choose<kSplits, Ring<KeyTile, kStages>, FollowingRing<KeyTile, kStages>>::Type keys;
  const Ring<ValueTile, kStages> values;
  Writer writer;
  SplitterFor<Element, kRingBytes - kStages * kStageBytes> splitter;

  INLINE StateScan(const Params& p, FlatIndex flat)
      : p(p), first_width(flat.take(p.width_slices) * kWidth), first_depth(flat.take(p.depth_slices) * kDepth),
        segment(p.timeline, flat, p.reverse), powers(*arena.take_small<ChunkPowers>()),
        keys(arena, kWarpgroupWarps, kBands), values(arena, kLandingWarps, kBands), writer(arena), splitter(arena) {}

  static INLINE void run(const Params& p) {
    StateScan scan(p, {blockIdx.x});
    begin_work();
    if (scan.segment.index < p.first_segment || scan.segment.index >= p.end_segment) return;
    Team::run(scan, [&](int band) INLINE_LAMBDA {
      Team::take_registers();
      scan.carry(band * kTileRows);
    });
  }

  template <Side kSide> INLINE void load() {
    const int end = turns();
    KEEP_ROLLED for (int turn = 0; turn < end; ++turn) {
      const Position at = segment.tokens(turn, first_depth);
      const Vacancy stage = values.vacancy(turn);
      if constexpr (kSplits) {
        const auto tile = keys[turn].template first_columns<kDepth>();
        if constexpr (kSide == Side::kLoading) land(values[turn], p.values, segment.tokens(turn, first_width), stage);
        splitter.template load<kSide>(tile, p.keys, at, keys.vacancy(turn));
        if (turn + 1 < end)
          splitter.template prefetch<kSide, decltype(tile)>(p.keys, segment.tokens(turn + 1, first_depth));
      } else {
        start_load(values[turn], p.values, segment.tokens(turn, first_width), stage);
        start_load(keys[turn], p.keys, at, stage);
        stage.publish();
      }
    }
  }

 private:
  // Nobody reads what the last block adds, unless the state leaves.
  INLINE int turns() const {
    const int unread = p.reverse ? lesser<int>(p.block_chunks, segment.chunks)
                                 : FlatIndex{segment.chunks - 1u}.take(p.block_chunks) + 1;
    return segment.chunks - (p.leaving.exists() ? 0 : unread);
  }

  INLINE void carry(int first_row) {
    const Position position = segment.state(first_width + first_row, first_depth);
    StateBand<Element, kDepth, Config::kRefined, true> state;
    state.read(p.entering, position);
    if (first_row == 0) powers.fill(decay_of(p.timeline.decay, segment.head), p.reverse, false);
    ptx::sync_threads(1, kBands * kWarpgroupThreads);

    const int block_chunks = p.block_chunks, last = turns();
    KEEP_ROLLED for (int turn = 0; turn < segment.chunks;) {
      const int block = p.block_chunks.divide(segment.chunk(turn).first / kChunk);
      if constexpr (kBands == 2) {
        const Position at{segment.batch, segment.head * p.blocks + block, position.row, position.column};
        if (p.snapshots.exists()) writer.store(p.snapshots, at, state.sums, state.unit.size);
      }
      if (turn == last) break;
      const int end = p.reverse ? segment.chunks - (block * block_chunks - segment.first / kChunk)
                                : lesser(turn + block_chunks, segment.chunks);
      KEEP_ROLLED for (; turn < end; ++turn) {
        const int length = segment.chunk(turn).length;
        values.wait_until_full(turn);
        const auto weighted = weighted_columns(values[turn], first_row, powers.value.by_distance(!p.reverse, length));
        if constexpr (kSplits) finish_reads(), values.release(turn);
        state.start_update(
            weighted, [&]() INLINE_LAMBDA { return keys.wait_until_full(turn), keys[turn]; }, powers, length);
        finish_products(state.sums);
        kSplits ? keys.release(turn) : values.release(turn);
      }
    }
    state.write(p.leaving, position);
    if constexpr (kBands == 2) writer.finish();
  }
};
