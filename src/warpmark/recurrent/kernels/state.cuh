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
  int heads, length, segment_length, segments;
};

struct Chunk {
  int first, length;
};

// One segment of one head, walked a chunk at a time.
template <bool kReverse> struct Segment {
  int head, index, batch, first, end, chunks, state_head;

  INLINE Segment(const Timeline& timeline, FlatIndex flat) {
    head = flat.take(timeline.heads);
    index = flat.take(timeline.segments);
    batch = flat.rest;
    first = index * timeline.segment_length;
    end = first + lesser(timeline.segment_length, timeline.length - first);
    chunks = divide_up(end - first, kChunk);
    state_head = head * timeline.segments + index;
  }

  INLINE Chunk chunk(int turn) const {
    const int start = first + (kReverse ? chunks - 1 - turn : turn) * kChunk;
    return {start, lesser(kChunk, end - start)};
  }
  INLINE Position tokens(int turn, int column) const { return {batch, head, chunk(turn).first, column}; }
  INLINE Position state(int row, int column) const { return {batch, state_head, row, column}; }
};

// 64 columns of a chunk's tile, each token scaled by its weight, as the first operand of a sum over tokens.
template <bool kFromEnd, class Tile>
INLINE Fragments<typename Tile::Format, kChunk> weighted_columns(Tile tile, int first, const ChunkPowers& powers, int length) {
  const auto weight = ChunkPowers::by_distance<kFromEnd>(powers.value, length, thread_column());
  Accumulator<kChunk> columns = read_tile(columns_of(tile, first));
  UNROLL for (int i = 0; i < columns.kCount; ++i) columns[i] *= weight(column_offset(i));
  return Fragments<typename Tile::Format, kChunk>(columns);
}

// Starts moving 64 rows of the state, from `first_row` on, past a chunk.
template <bool kReverse, int kDepth, class KeyTile, class ValueTile>
INLINE void start_state_update(Accumulator<kDepth>& state, KeyTile keys, ValueTile values, int first_row,
                               const ChunkPowers& powers, int length) {
  const float carry = powers.value[kChunk + length], remainder = powers.remainder[length];
  start_merged_product(state, weighted_columns<!kReverse>(values, first_row, powers, length), columns_of(keys),
                       [=](int, float old, float added) INLINE_LAMBDA {
                         // The carry's rounding error would compound from chunk to chunk.
                         if constexpr (KeyTile::Format::kParts == 3) added = fmaf(old, remainder, added);
                         return fmaf(old, carry, added);
                       });
}
