// A state carried through time in registers: the part that the sweep and the scan share.
//
// Every pass is the same recurrence over some keys and values. Token t adds value_t key_t' to the state, which
// is held with a row for each value column ("width") and a column for each key column ("depth").
#pragma once

#include "recurrent/kernels/decay.cuh"
#include "recurrent/kernels/float_stream.cuh"
#include "recurrent/kernels/units.cuh"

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

// 64 columns of a chunk's tile, each token scaled by its weight, as rows for a sum over tokens.
template <class Tile> INLINE Accumulator<kChunk> weighted_columns(Tile tile, int first, const float* weights) {
  Accumulator<kChunk> columns = read_vectors<true>(tile, first);
  UNROLL for (int i = 0; i < columns.kCount; ++i) columns[i] *= weights[thread_column() + column_offset(i)];
  return columns;
}

// Rounding weighted columns to 16 bits leaves its error in the state for good. kRefined adds a second part.
template <class Element, bool kRefined>
using WeightedColumns = Fragments<
    typename Choose<kSame<Element, float>, OperandFormat<float>, Format<Element, 1 + kRefined>>::Type, kChunk>;

// Clears the weighted values of tokens whose key is zero. They add nothing, and must not set the unit of those that do.
template <class Tile> INLINE void drop_tokens_without_keys(Accumulator<kChunk>& values, Tile keys) {
  UNROLL for (int first = 0; first < kChunk; first += 32) {
    u32 bits = 0, have_keys = 0;
    KEEP_ROLLED for (int column = 0; column < Tile::kColumns && have_keys != ~0u; column += 8) {
      u32 words[4];
      ptx::load_shared(words, keys.at(0, first + lane_index(), column));
      bits |= words[0] | words[1] | words[2] | words[3];
      have_keys = __ballot_sync(~0u, bits & 0x7fff7fffu);
    }
    if (have_keys == ~0u) continue;
    UNROLL for (int i = 0; i < 16; ++i) {
      if (!(have_keys >> thread_column() >> column_offset(i) & 1)) values[first / 2 + i] *= 0.f;
    }
  }
}

// 64 rows of a state. kMovesPairs adds code for states whose rows lie together in memory.
template <class Element, int kDepth, bool kRefined, bool kMovesPairs = false> struct StateBand {
  Accumulator<kDepth> sums;
  RunningUnit<Element> unit;

  INLINE void read(const Matrix<float>& source, Position at) {
    if (!kMovesPairs || source.access == Access::kElements) {
      sums.read(source, at);
    } else {
      sums.clear();
      visit_pairs(source, at, [&](int i, float2* element) INLINE_LAMBDA {
        const float2 pair = *element;
        sums[i] = pair.x, sums[i + 1] = pair.y;
      });
    }
    unit = RunningUnit<Element>(unit_in_warp<Element>(sums));
    sums = scaled(sums, inverse_of(unit.size));
  }

  INLINE void write(const Matrix<float>& target, Position at) const {
    if (kMovesPairs && target.access != Access::kElements) {
      visit_pairs(target, at, [&](int i, float2* element) INLINE_LAMBDA {
        *element = {sums[i] * unit.size, sums[i + 1] * unit.size};
      });
    } else if (target.exists()) {
      sums.visit(target, at, [&](int i, float* element) INLINE_LAMBDA { *element = sums[i] * unit.size; });
    }
  }

  // Starts moving the rows past a chunk, given its weighted values. `keys()` waits for their tile and returns it.
  template <class Keys>
  INLINE void start_update(Accumulator<kChunk> values, Keys keys, const ChunkPowers& powers, int length) {
    const auto key_tile = [&]() INLINE_LAMBDA { return keys().template first_columns<kDepth>(); };
    // With a slower decay, all of a chunk's weights fit float16's range.
    if (kHasUnits<Element> && powers.value.across(kChunk) < 0x1p-13f) drop_tokens_without_keys(values, key_tile());
    const float carry = unit.move_to(unit_in_warp<Element>(values), powers.value.across(length));
    const float remainder = powers.remainder[length];
    const WeightedColumns<Element, kRefined> rows(scaled(values, inverse_of(unit.size)));
    const auto merge = [=](int, float old, float added) INLINE_LAMBDA {
      // The carry's rounding error would compound from chunk to chunk.
      if constexpr (kSame<Element, float>) added = fmaf(old, remainder, added);
      return fmaf(old, carry, added);
    };
    start_merged_product<kDepth <= 96 ? 96 : kPanel>(sums, rows, columns_of(key_tile()), merge);
  }

 private:
  // Pairs fill whole sectors of memory, and single values do not.
  template <class Action> static INLINE void visit_pairs(const Matrix<float>& matrix, Position at, Action action) {
    const Region<float> region = matrix.from(at.moved(thread_row(), thread_column()));
    UNROLL for (int i = 0; i < kDepth / 2; i += 2) {
      if (region.holds(row_offset(i), column_offset(i)))
        action(i, reinterpret_cast<float2*>(region.at(row_offset(i), 0) + column_offset(i)));
    }
  }
};
