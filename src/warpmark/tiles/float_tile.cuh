// float32 tiles that reach shared memory as they are, without passing through registers.
#pragma once

#include "tiles/load.cuh"

template <int kRows_, int kColumns_> struct FloatTile {
  static constexpr int kRows = kRows_, kColumns = kColumns_, kBytes = kRows * kColumns * sizeof(float);
  u32 base;

  INLINE u32 at(u32 row, u32 column) const {
    return SharedTile<Format<bfloat16>, kRows, 2 * kColumns>{base}.at(0, row, 2 * column);
  }
};

// A warpgroup's asynchronous copies, of kWidth elements each.
template <int kWidth, class Tile> INLINE void copy_to_tile(Tile tile, const TiledMatrix<float>& source, Position at) {
  constexpr int kRowStep = kWarpgroupThreads * kWidth / Tile::kColumns;
  const int first_row = thread_in_group() * kWidth / Tile::kColumns;
  const int column = thread_in_group() * kWidth % Tile::kColumns;
  const Region<float> region = source.from(at.moved(first_row, column));
  const int rows = region.columns > 0 ? region.rows : 0;
  const float* element = region.corner;
  UNROLL_BY(4) for (int row = 0; row < Tile::kRows; row += kRowStep, element += kRowStep * region.row_stride) {
    const float* const safe = row < rows ? element : source.matrix.data;
    if (kWidth == 1) ptx::copy_word_async(tile.at(first_row + row, column), safe, row < rows);
    else ptx::copy_async(tile.at(first_row + row, column), safe, row < rows);
  }
}

// Fills a ring's stage. The warps that call it are those that load native tiles.
template <class Tile>
INLINE void land(Tile tile, const TiledMatrix<float>& source, Position at, const Vacancy& stage) {
  stage.wait();
#if HOPPER
  if (source.access() == Access::kBoxes) {
    if ((ALL_ALIGNED || uniform_warp_index() == 0) && ptx::is_elected()) {
      load_boxes<Tile::kRows, Tile::kColumns>(tile.base, source, at, stage.filled);
    }
    return stage.publish();
  }
#endif
  if (source.access() == Access::kVectors) copy_to_tile<4>(tile, source, at);
  else copy_to_tile<1>(tile, source, at);
  ptx::expect_copies(stage.filled);
  stage.publish();
}
