// One triangle of each block's scores: row_t . column_s, weighted by the decay over their lag.
#pragma once

#include "recurrent/kernels/blocks.cuh"

template <class Config> struct BlockScores {
  using Element = typename Config::Element;
  using Stored = typename Config::Stored;
  using Writer = TileWriter<Stored, 2>;
  static constexpr int kThreads = kProductThreads, kSide = kProductRows;
  using Stream =
      ProductStream<FullRange<Element>, kSide, Config::kSharedBytes - SharedArena::kSmallBytes - Writer::kBytes>;

  struct Params {
    TiledMatrix<Element> rows, columns;
    TiledMatrix<Stored> scores;
    TiledMatrix<Stored> slopes;          // if wanted: the scores' derivative by the decay
    TiledMatrix<Stored> partner_slopes;  // if given: dotted with the unweighted scores, for the decay's gradient
    BlockGrid grid;
    int include_current;
    int rows_are_columns;
    int mirrors;  // fills the upper triangle of a matrix whose lower one is there
  };

  struct Tile : TilePlace {
    int row, column;  // within the block
    bool is_square;

    INLINE Tile(const Params& p, u32 tile) : TilePlace(p.grid, tile) {
      int earlier = within_block, later = 0;
      while (earlier > later) earlier -= ++later;
      row = (p.mirrors ? earlier : later) * kSide;
      column = (p.mirrors ? later : earlier) * kSide;
      is_square = p.rows_are_columns && row == column;
    }
    INLINE Factor<Element, false> factor(const TiledMatrix<Element>& source, int token) const {
      return {source, {batch, head, block_start + token, 0}};
    }
    INLINE Position position() const { return {batch, head, block_start + row, column}; }
  };

  // Indexed by row - column within the tile, plus kSide.
  struct LagTables {
    float mask[2 * kSide], slope[2 * kSide];
  };

  LagTables& tables;
  Writer writer;

  INLINE explicit BlockScores(SharedArena& arena) : tables(*arena.take_small<LagTables>()), writer(arena) {}

  static INLINE void run(const Params& p) { run_tiles<BlockScores>(p); }
  static INLINE int slabs(const Params& p) { return divide_up(p.rows.matrix.columns, kPanel); }

  static INLINE void load(const Params& p, Stream& stream, const Tile& tile) {
    stream.load(tile.factor(p.rows, tile.row), tile.factor(p.columns, tile.column), slabs(p), tile.is_square);
    if (p.partner_slopes.matrix.exists()) stream.load_partner(p.partner_slopes, tile.position());
  }

  INLINE void compute(const Params& p, Stream& stream, const Tile& tile, int first_row) {
    fill_tables(p, tile);
    Accumulator<kSide> sums;
    sums.clear();
    stream.multiply(sums, first_row, tile.factor(p.rows, tile.row), tile.factor(p.columns, tile.column), slabs(p), true,
                    tile.is_square);
    if (p.partner_slopes.matrix.exists()) tile.write_share(p.grid, first_row, stream.dot(sums, first_row).total());

    const Position at = tile.position().moved(first_row, 0);
    const int origin = kSide + first_row + thread_row() - thread_column();
    KEEP_ROLLED for (int result = 0; result < 2; ++result) {
      const TiledMatrix<Stored>& target = result == 0 ? p.scores : p.slopes;
      if (!target.matrix.exists()) continue;
      const float* weight = (result == 0 ? tables.mask : tables.slope) + origin;
      Accumulator<kSide> weighted;
      UNROLL for (int i = 0; i < sums.kCount; ++i)
        weighted[i] = masked(sums[i], weight[row_offset(i) - column_offset(i)]);
      writer.write(target, at, weighted, p.mirrors && tile.row == tile.column);
    }
  }

 private:
  INLINE void fill_tables(const Params& p, const Tile& tile) {
    const int index = threadIdx.x - kWarpgroupThreads, ahead = tile.row - tile.column + index - kSide;
    const int lag = p.mirrors ? -ahead : ahead;
    const Power power(decay_of(p.grid.decay, tile.head), lag);
    ptx::sync_threads(1, 2 * kWarpgroupThreads);
    tables.mask[index] = power.mask(lag, p.include_current);
    tables.slope[index] = power.slope;
    ptx::sync_threads(1, 2 * kWarpgroupThreads);
  }
};
