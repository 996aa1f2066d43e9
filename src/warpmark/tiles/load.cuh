// Brings tiles from global to shared memory. The block's first kLoaderWarps warps call each function. What lies outside the
// matrix arrives as zeros.
#pragma once

#include "tiles/matrix.cuh"
#include "tiles/shared.cuh"

constexpr int kBoxRows = 64;  // a tensor map for loads has boxes of 64 rows and one panel

// One warp can keep TMA busy. The rest of its warpgroup then has nothing to do.
template <class Format> constexpr int kLoaderWarps = HOPPER && ALL_ALIGNED && Format::kParts == 1 ? 1 : kWarpgroupWarps;
template <class Format> INLINE bool is_idle_loader() { return uniform_warp_index() >= kLoaderWarps<Format>; }

// Shares each 64x64 square of a tile among a warpgroup, a vector to a thread and several rows to a pass.
template <class Element, class Tile> struct SquareWalk {
  static constexpr int kWidth = Vector<Element>::kWidth;
  static constexpr int kRowStep = kWarpgroupThreads * kWidth / kPanel, kPasses = kBoxRows / kRowStep;
  static constexpr int kPanels = Tile::kColumns / kPanel, kSquares = Tile::kRows / kBoxRows * kPanels;

  static INLINE int row(u32 square) { return square / kPanels * kBoxRows + thread_in_group() * kWidth / kPanel; }
  static INLINE int column(u32 square) { return square % kPanels * kPanel + thread_in_group() * kWidth % kPanel; }
};

template <class Tile, class Element> INLINE void store_converted(Tile tile, int row, int column, Vector<Element> vector) {
  using Format = typename Tile::Format;
  if constexpr (kIsNative<Element, Format>) {
    ptx::store_shared<4>(tile.at(0, row, column), vector.words);
  } else {
    constexpr int kWords = Vector<Element>::kWidth / 2;
    u32 words[Format::kParts][kWords];
    UNROLL for (int i = 0; i < kWords; ++i) Format::split(words, i, vector.pair(i).x, vector.pair(i).y);
    UNROLL for (int part = 0; part < Format::kParts; ++part) ptx::store_shared<kWords>(tile.at(part, row, column), words[part]);
  }
}

// The way for any strides, and for elements that must be split. The first loads are under way before the wait.
template <class Tile, class Element, class Wait>
INLINE void load_through_registers(Tile tile, const TiledMatrix<Element>& source, Position at, Wait wait_for_tile) {
  using Walk = SquareWalk<Element, Tile>;
  KEEP_ROLLED for (int square = 0; square < Walk::kSquares; ++square) {
    const int row = Walk::row(square), column = Walk::column(square);
    Vector<Element> vectors[Walk::kPasses];
    source.from(at.moved(row, column)).read_vectors(vectors, Walk::kRowStep);
    if (square == 0) wait_for_tile();
    // Rows a multiple of eight apart have the same swizzle.
    UNROLL for (int i = 0; i < Walk::kPasses; ++i) store_converted(Tile{tile.base + i * Walk::kRowStep * 128}, row, column, vectors[i]);
  }
  ptx::fence_shared_stores();
}

// Starts a load into a tile of a ring's stage. The stage's first load waits for it. The caller publishes it.
template <class Tile, class Element>
INLINE void start_load(Tile tile, const TiledMatrix<Element>& source, Position at, const Vacancy& stage) {
  using Walk = SquareWalk<Element, Tile>;
  const u32 barrier = stage.filled;
  const auto wait_for_tile = [&]() INLINE_LAMBDA {
    if (tile.base == stage.tile) stage.wait();
  };
  if constexpr (kIsNative<Element, typename Tile::Format>) {
#if HOPPER
    if (source.access() == Access::kBoxes) {
      const Position box = source.in_map(at);
      wait_for_tile();
      if ((!ALL_ALIGNED && uniform_warp_index() > 0) || !ptx::is_elected()) return;
      ptx::expect_bytes(barrier, Tile::kBytes);
      UNROLL for (int square = 0; square < Walk::kSquares; ++square) {
        const int row = square / Walk::kPanels * kBoxRows, column = square % Walk::kPanels * kPanel;
        ptx::load_box(tile.unswizzled(0, row, column), source.map, box.column + column, box.row + row, box.head, box.batch, barrier);
      }
      return;
    }
#else
    if (source.access() == Access::kVectors) {
      wait_for_tile();
      KEEP_ROLLED for (int square = 0; square < Walk::kSquares; ++square) {
        const Region<Element> region = source.from(at.moved(Walk::row(square), Walk::column(square)));
        UNROLL for (int row = 0; row < kBoxRows; row += Walk::kRowStep) {
          const bool inside = region.holds(row, 0);
          ptx::copy_async(tile.at(0, Walk::row(square) + row, Walk::column(square)),
                          inside ? region.at(row, 0) : source.matrix.data, inside);
        }
      }
      ptx::expect_copies(barrier);
      return;
    }
#endif
  }
  load_through_registers(tile, source, at, wait_for_tile);
}

// Loads through registers have one square in flight, so they ask L2 for a tile some time before they need it.
template <class Tile, class Element> INLINE void prefetch(const TiledMatrix<Element>& source, Position at) {
  if constexpr (!kIsNative<Element, typename Tile::Format>) {
    constexpr u32 kLineWidth = 128 / sizeof(Element), kLinesPerRow = Tile::kColumns / kLineWidth;
    const Region<Element> region = source.from(at);
    KEEP_ROLLED for (u32 line = thread_in_group(); line < Tile::kRows * kLinesPerRow; line += kWarpgroupThreads) {
      const int row = line / kLinesPerRow, column = line % kLinesPerRow * kLineWidth;
      if (region.holds(row, column)) ptx::prefetch_to_l2(region.at(row, column));
    }
  }
}

template <class Ring, class Element> INLINE void fill(const Ring& ring, u32 turn, const TiledMatrix<Element>& source, Position at) {
  start_load(ring[turn], source, at, ring.vacancy(turn));
  ring.vacancy(turn).publish();
}
