// The scores' gradient, which the key pass of a wide head keeps so that the query pass need not form it again.
#pragma once

#include "flash/kernels/work.cuh"
#include "tiles/registers.cuh"

// Each block of 64 packed rows has a matrix, along the batch dimension, with a row for each key position. Its columns
// are in the order of a thread's registers, so that a thread stores whole vectors.
template <class Element> struct KeptScores {
  TiledMatrix<Element> blocks;

  // The packed row of a column, and the other way round.
  static INLINE int reordered(int index) { return index & ~30 | (index & 6) << 2 | (index & 24) >> 2; }

  template <class Work> static INLINE Position place(const Work& work, const Item& item, int first_packed, int key) {
    return {work.first_row_block(item) + int(u32(first_packed) / kTileRows), item.key_head, key, 0};
  }

  // Stores the upper or the lower of this thread's two keys, unless it lies outside the matrix.
  template <class Format> INLINE void keep(Position at, const Fragments<Format, kTileRows>& scores, int half) const {
    const Region<Element> row = blocks.from(at);
    if (row.rows <= 0) return;
    UNROLL for (int index = 0; index < 2; ++index) {
      const u32* words = &scores.words[0][8 * index + half];
      ptx::store_global(row.corner + 32 * index + 4 * thread_column(), {words[0], words[2], words[4], words[6]});
    }
  }
};
