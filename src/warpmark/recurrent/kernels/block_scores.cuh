// One triangle of each block's scores: row_t . column_s, weighted by the decay over their lag.
#pragma once

#include "recurrent/kernels/blocks.cuh"

template <class Config> struct BlockScores {
  using Element = typename Config::Element;
  static constexpr int kBands = Config::kBands, kSide = kBands * kTileRows;
  using Team = Crew<Element, kBands, Config::kResidentBlocks>;
  using Writer = StoredTileWriter<Element, kBands>;
  using Stream = BlockStream<Config, kSide, Writer::kBytes>;
  static constexpr int kThreads = Team::kThreads;

  struct Params {
    TiledMatrix<Element> rows, columns;
    StoredTiles<Element> scores;
    StoredTiles<Element> slopes;          // if wanted: the scores' derivative by the decay
    StoredTiles<Element> partner_slopes;  // if given: dotted with the unweighted scores, for the decay's gradient
    BlockGrid grid;
    int include_current;
    int rows_are_columns;
    int mirrors;  // fills the upper triangle of a matrix whose lower one is there
  };

  struct Tile : TilePlace {
    int row, column;  // within the block
    int depth, slab_count;
    bool is_square;

    INLINE Tile(const Params& p, u32 tile) : TilePlace(p.grid, tile) {
      int earlier = within_block, later = 0;
      while (earlier > later) earlier -= ++later;
      row = (p.mirrors ? earlier : later) * kSide;
      column = (p.mirrors ? later : earlier) * kSide;
      depth = first_depth(p.grid);
      slab_count = slabs(p.grid, p.rows.matrix.columns);
      is_square = p.rows_are_columns && row == column;
    }
    INLINE Factor<Element, false> factor(const TiledMatrix<Element>& source, int token) const {
      return {source, {batch, head, block_start + token, depth}};
    }
    INLINE Position position() const { return {batch, sliced_head, block_start + row, column}; }
  };

  // Indexed by row - column within the tile, plus kSide.
  struct LagTables {
    float mask[2 * kSide], slope[2 * kSide];
  };

  LagTables& tables;
  Writer writer;

  INLINE explicit BlockScores(SharedArena& arena) : tables(*arena.take_small<LagTables>()), writer(arena) {}

  static INLINE void run(const Params& p) { TileLoop<BlockScores>(p).run(); }

  template <Side kLoader> static INLINE void load(const Params& p, Stream& stream, const Tile& tile) {
    stream.template load<kLoader>(tile.factor(p.rows, tile.row), tile.factor(p.columns, tile.column), tile.slab_count,
                                  tile.is_square);
    if (p.partner_slopes.exists()) stream.template load_partner<kLoader>(p.partner_slopes.values, tile.position());
  }

  INLINE void compute(const Params& p, Stream& stream, const Tile& tile, int first_row) {
    fill_tables(p, tile);
    Accumulator<kSide> sums;
    sums.clear();
    stream.multiply(sums, first_row, tile.factor(p.rows, tile.row), tile.factor(p.columns, tile.column),
                    tile.slab_count, true, tile.is_square);
    if (p.partner_slopes.exists()) {
      const float unit = p.partner_slopes.unit_at(tile.position());
      tile.template write_share<kBands>(p.grid, first_row, stream.dot(sums, first_row).total() * unit);
    }
    if (tile.slice > 0 && p.grid.slice_depth == 0) return;

    const Position at = tile.position().moved(first_row, 0);
    const int origin = kSide + first_row + thread_row() - thread_column();
    KEEP_ROLLED for (int result = 0; result < 2; ++result) {
      const StoredTiles<Element>& target = result == 0 ? p.scores : p.slopes;
      if (!target.exists()) continue;
      const float* weight = (result == 0 ? tables.mask : tables.slope) + origin;
      Accumulator<kSide> weighted;
      UNROLL for (int i = 0; i < sums.kCount; ++i)
        weighted[i] = masked(sums[i], weight[row_offset(i) - column_offset(i)]);
      writer.store(target, at, weighted, 1.f, p.mirrors && tile.row == tile.column);
    }
  }

 private:
  INLINE void fill_tables(const Params& p, const Tile& tile) {
    const int index = threadIdx.x - kWarpgroupThreads, ahead = tile.row - tile.column + index - kSide;
    const int lag = p.mirrors ? -ahead : ahead;
    const Power power(decay_of(p.grid.decay, tile.head), lag);
    ptx::sync_threads(1, kBands * kWarpgroupThreads);
    tables.mask[index] = power.mask(lag, p.include_current);
    tables.slope[index] = power.slope;
    ptx::sync_threads(1, kBands * kWarpgroupThreads);
  }
};
