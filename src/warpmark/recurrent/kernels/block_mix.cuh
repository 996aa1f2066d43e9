// A block's outputs: what its queries read from the state that enters it, plus its scores times its values.
// As in the sweep, the context and each gradient are this product over different arrays.
#pragma once

#include "recurrent/kernels/blocks.cuh"

// kReverse runs against time, and so reads the scores transposed. Snapshots are [L,E], and with kIsLatent the output
// is L wide.
template <class Config> struct BlockMix {
  using Element = typename Config::Element;
  static constexpr int kBands = Config::kBands, kRows = kBands * kTileRows, kColumns = Config::kColumns;
  static constexpr bool kReverse = Config::kReverse, kIsLatent = Config::kIsLatent;
  using Team = Crew<Element, kBands, Config::kResidentBlocks>;
  using Writer = TileWriter<Element, kBands>;
  using Stream = BlockStream<Config, kColumns, Writer::kBytes>;
  static constexpr int kThreads = Team::kThreads;

  struct Params {
    TiledMatrix<Element> queries;
    StoredTiles<Element> snapshots, scores;
    TiledMatrix<Element> values;
    TiledMatrix<Element> partner;  // if given: dotted with what the state gave, for the decay's gradient
    TiledMatrix<Element> output;
    BlockGrid grid;
    Divisor row_tiles, last_row_tiles, resident_blocks;  // the first two of a block of tokens
    int stateless_block;                                 // which a state of zeros enters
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
      row = FlatIndex{place + p.resident_blocks.divide(tile - place)}.take(row_tiles) * kRows;

      first_token = kReverse ? row : 0;
      const int end = kReverse || p.uses_both_triangles ? block_length : lesser(block_length, row + kRows);
      score_slabs = p.output.matrix.exists() ? divide_up(end - first_token, kPanel) : 0;
      state_slabs = block == p.stateless_block ? 0 : slabs(p.grid, p.queries.matrix.columns);
    }

    INLINE bool has_partner() const { return kIsLatent && p.partner.matrix.exists(); }
    INLINE Position at(int token, int first_column) const { return {batch, head, block_start + token, first_column}; }
    INLINE Factor<Element, false> queries() const { return {p.queries, at(row, first_depth(p.grid))}; }
    INLINE Factor<Element, !kIsLatent> state() const {
      return {p.snapshots.values, {batch, snapshot, kIsLatent ? column : first_depth(p.grid), kIsLatent ? 0 : column}};
    }
    INLINE Factor<Element, kReverse> scores() const {
      return {p.scores.values, {batch, sliced_head, block_start + row, kReverse ? row : 0}};
    }
    INLINE Factor<Element, true> values() const { return {p.values, at(first_token, column)}; }
  };

  Writer writer;
  Accumulator<kColumns> sums;

  INLINE explicit BlockMix(SharedArena& arena) : writer(arena) { sums.clear(); }

  static INLINE void run(const Params& p) { TileLoop<BlockMix>(p).run(); }

  template <Side kLoader> static INLINE void load(const Params& p, Stream& stream, const Tile& tile) {
    stream.template load<kLoader>(tile.queries(), tile.state(), tile.state_slabs);
    if (tile.has_partner() && tile.state_slabs > 0)
      stream.template load_partner<kLoader>(p.partner, tile.at(tile.row, tile.column));
    stream.template load<kLoader>(tile.scores(), tile.values(), tile.score_slabs);
  }

  INLINE void compute(const Params& p, Stream& stream, const Tile& tile, int first_row) {
    float share = 0.f;
    if (tile.state_slabs > 0) {
      const float decay = decay_of(p.grid.decay, tile.head);
      const Region<float> units = p.snapshots.units_from(tile.state().at);
      add_term(stream, first_row, tile.queries(), tile.state(), tile.state_slabs, false, [&](int depth, int column) {
        return kIsLatent ? units.read(column, depth) : units.read(depth, column);
      });
      const int token = tile.row + first_row + thread_row();
      const Power upper(decay, kReverse ? tile.block_length - token : token);
      const Power lower(decay, kReverse ? tile.block_length - token - 8 : token + 8);
      if (tile.has_partner()) share = stream.dot(sums, first_row).weighted(upper.slope, lower.slope);
      sums.scale_rows({float(upper.value), float(lower.value)});
    }
    if (tile.has_partner()) tile.template write_share<kBands>(p.grid, first_row, share);
    if (tile.score_slabs == 0) return;
    const Region<float> units = p.scores.units_from(tile.scores().at);
    add_term(stream, first_row, tile.scores(), tile.values(), tile.score_slabs, tile.state_slabs > 0,
             [&](int depth, int) { return kReverse ? units.read(depth, 0) : units.read(0, depth); });
    const Position at{tile.batch, tile.sliced_head, tile.block_start + tile.row + first_row, tile.column};
    writer.write(p.output, at, sums, p.adds_to_output);
  }

 private:
  // `unit_at(depth, column)` counts in squares of the stored factor. The sums move from one square's unit to the next.
  template <class Left, class Right, class UnitAt>
  INLINE void add_term(Stream& stream, int first_row, Left left, Right right, int slabs, bool accumulates,
                       UnitAt unit_at) {
    if constexpr (!kHasUnits<Element>) return stream.multiply(sums, first_row, left, right, slabs, accumulates);
    constexpr int kSquares = divide_up(kColumns, kUnitSide), kSlabs = kUnitSide / kPanel;
    RunningUnit<Element> units[kSquares];
    float wanted[kSquares], factors[kSquares];
    UNROLL for (int square = 0; square < kSquares; ++square) {
      units[square] = RunningUnit<Element>(accumulates ? 1.f : kLeastUnit);
      wanted[square] = unit_at(0, square);
    }
    if (!accumulates) sums.clear();
    KEEP_ROLLED for (int slab = 0; slab < slabs; slab += kSlabs) {
      UNROLL for (int square = 0; square < kSquares; ++square) {
        factors[square] = units[square].move_to(fmaxf(wanted[square], kLeastUnit));
        wanted[square] = unit_at(slab / kSlabs + 1, square);
      }
      UNROLL for (int i = 0; i < sums.kCount; ++i) sums[i] *= factors[2 * i / kUnitSide];
      stream.multiply(sums, first_row, left, right, lesser(kSlabs, slabs - slab), true);
    }
    UNROLL for (int i = 0; i < sums.kCount; ++i) sums[i] *= units[2 * i / kUnitSide].size;
  }
};
