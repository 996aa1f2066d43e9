// A state carried through time in registers: the part that the sweep and the scan share.
//
// Every pass is the same recurrence over some keys and values. Token t adds value_t key_t' to the state, which
// is held with a row for each value column ("width") and a column for each key column ("depth").
#pragma once

#include "recurrent/kernels/decay.cuh"
#include "tiles/multiply.cuh"

// Time is cut into segments that run side by side. Their states lie along the head dimension.
struct Timeline {
  Matrix<float> decay;
  Divisor heads, segments;
  int length, segment_length;
};

struct Chunk {
  int first, length;
};

// One segment of one head, walked a chunk at a time.
struct Segment {
  bool reverse;
  int head, index, batch, first, end, chunks, state_head;

  INLINE Segment(const Timeline& timeline, FlatIndex flat, bool reverse) : reverse(reverse) {
    head = flat.take(timeline.heads);
    index = flat.take(timeline.segments);
    batch = flat.rest;
    first = index * timeline.segment_length;
    end = first + lesser(timeline.segment_length, timeline.length - first);
    chunks = divide_up(end - first, kChunk);
    state_head = head * timeline.segments + index;
  }

  INLINE Chunk chunk(int turn) const {
    const int start = first + (reverse ? chunks - 1 - turn : turn) * kChunk;
    return {start, lesser(kChunk, end - start)};
  }
  INLINE Position tokens(int turn, int column) const { return {batch, head, chunk(turn).first, column}; }
  INLINE Position state(int row, int column) const { return {batch, state_head, row, column}; }
};

// 64 columns of a chunk's tile, each token scaled by its weight, as the first operand of a sum over tokens.
// Rounding these to bfloat16 leaves its error in the state for good. kRefined adds a second part against that.
template <bool kRefined, class Tile> INLINE auto weighted_columns(Tile tile, int first, const float* weights) {
  Accumulator<kChunk> columns = read_tile(columns_of(tile, first));
  UNROLL for (int i = 0; i < columns.kCount; ++i) columns[i] *= weights[thread_column() + column_offset(i)];
  return Fragments<Format<bfloat16, Tile::Format::kParts == 1 ? 1 + kRefined : Tile::Format::kParts>, kChunk>(columns);
}

// Starts moving 64 rows of the state, from `first_row` on, past the chunk of this turn. The values must be there.
template <bool kRefined, int kDepth, class KeyRing, class ValueTile>
INLINE void start_state_update(Accumulator<kDepth>& state, const KeyRing& keys, ValueTile values, int first_row,
                               const ChunkPowers& powers, const Segment& segment, int turn) {
  const int length = segment.chunk(turn).length;
  const float carry = powers.value.across(length), remainder = powers.remainder[length];
  const auto weighted =
      weighted_columns<kRefined>(values, first_row, powers.value.by_distance(!segment.reverse, length));
  keys.wait_until_full(turn);
  start_merged_product(state, weighted, columns_of(keys[turn]), [=](int, float old, float added) INLINE_LAMBDA {
    // The carry's rounding error would compound from chunk to chunk.
    if constexpr (ValueTile::Format::kParts == 3) added = fmaf(old, remainder, added);
    return fmaf(old, carry, added);
  });
}
