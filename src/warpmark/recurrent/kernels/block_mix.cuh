// A block's outputs: what its queries read from the state that enters it, plus its scores times its values.
// As in the sweep, the context and each gradient are this product over different arrays.
#pragma once

#include "recurrent/kernels/blocks.cuh"

// kReverse runs against time, and so reads the scores transposed. kStateTransposed contracts over a
// snapshot's rows.
template <class Config> struct BlockMix {
  using Element = typename Config::Element;
  using Stored = typename Config::Stored;
  using Writer = TileWriter<Element, 2>;
  static constexpr int kThreads = kProductThreads, kColumns = Config::kColumns;
  static constexpr bool kReverse = Config::kReverse, kStateTransposed = Config::kStateTransposed;
  using Stream =
      ProductStream<FullRange<Element>, kColumns, Config::kSharedBytes - SharedArena::kSmallBytes - Writer::kBytes>;

  struct Params {
    TiledMatrix<Element> queries;
    TiledMatrix<Stored> snapshots, scores;
    TiledMatrix<Element> values;
    TiledMatrix<Element> partner;  // if given: dotted with what the state gave, for the decay's gradient
    TiledMatrix<Element> output;
    BlockGrid grid;
    Divisor row_tiles, last_row_tiles, resident_blocks;  // the first two of a block of tokens
    int uses_both_triangles, adds_to_output;
  };

  struct Tile : TilePlace {
    const Params& p;
    int row, column;  // `row` within the block
    int first_token, score_slabs, state_slabs;

    INLINE Tile(const Params& p, u32 tile) : TilePlace(p.grid, tile), p(p) {
      const Divisor row_tiles = block + 1 < p.grid.blocks ? p.row_tiles : p.last_row_tiles;
      FlatIndex flat{u32(within_block)};
      const int place = flat.take(row_tiles);
      column = flat.rest * kColumns;
      // Later rows cost more, so each round of tiles shifts which row a thread block gets.
      row = FlatIndex{place + p.resident_blocks.divide(tile - place)}.take(row_tiles) * kProductRows;

      first_token = kReverse ? row : 0;
      const int end = kReverse || p.uses_both_triangles ? block_length : lesser(block_length, row + kProductRows);
      score_slabs = p.output.matrix.exists() ? divide_up(end - first_token, kPanel) : 0;
      state_slabs = p.snapshots.matrix.exists() ? divide_up(p.queries.matrix.columns, kPanel) : 0;
    }

    INLINE Position at(int token, int first_column) const { return {batch, head, block_start + token, first_column}; }
    INLINE Factor<Element, false> queries() const { return {p.queries, at(row, 0)}; }
    INLINE Factor<Stored, kStateTransposed> state() const {
      return {p.snapshots, {batch, snapshot, kStateTransposed ? 0 : column, kStateTransposed ? column : 0}};
    }
    INLINE Factor<Stored, kReverse> scores() const { return {p.scores, kReverse ? at(first_token, row) : at(row, 0)}; }
    INLINE Factor<Element, true> values() const { return {p.values, at(first_token, column)}; }
  };

  Writer writer;
  Accumulator<kColumns> sums;

  INLINE explicit BlockMix(SharedArena& arena) : writer(arena) { sums.clear(); }

  static INLINE void run(const Params& p) { run_tiles<BlockMix>(p); }

  static INLINE void load(const Params& p, Stream& stream, const Tile& tile) {
    stream.load(tile.queries(), tile.state(), tile.state_slabs);
    if (kStateTransposed && p.partner.matrix.exists()) stream.load_partner(p.partner, tile.at(tile.row, tile.column));
    stream.load(tile.scores(), tile.values(), tile.score_slabs);
  }

  INLINE void compute(const Params& p, Stream& stream, const Tile& tile, int first_row) {
    if (tile.state_slabs > 0) {
      const float decay = decay_of(p.grid.decay, tile.head);
      stream.multiply(sums, first_row, tile.queries(), tile.state(), tile.state_slabs, false);
      const int token = tile.row + first_row + thread_row();
      const Power upper(decay, kReverse ? tile.block_length - token : token);
      const Power lower(decay, kReverse ? tile.block_length - token - 8 : token + 8);
      if (kStateTransposed && p.partner.matrix.exists()) {
        tile.write_share(p.grid, first_row, stream.dot(sums, first_row).weighted(upper.slope, lower.slope));
      }
      sums.scale_rows({float(upper.value), float(lower.value)});
    }
    if (tile.score_slabs == 0) return;
    stream.multiply(sums, first_row, tile.scores(), tile.values(), tile.score_slabs, tile.state_slabs > 0);
    writer.write(p.output, tile.at(tile.row + first_row, tile.column), sums, p.adds_to_output);
  }
};
