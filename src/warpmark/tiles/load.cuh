// Brings tiles from global to shared memory. The block's first kLoaderWarps warps call each function. What lies outside
// the matrix arrives as zeros.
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

  // A pass's rows are a multiple of eight from the first pass's, so they have the same swizzle.
  static INLINE u32 pass_offset(int pass) { return pass * kRowStep * 128; }

  static INLINE void store(Tile tile, int square, const Vector<Element> (&vectors)[kPasses]) {
    using Format = typename Tile::Format;
    const u32 first = tile.at(0, row(square), column(square));
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      if constexpr (kIsNative<Element, Format>) {
        ptx::store_shared<4>(first + pass_offset(pass), vectors[pass].words);
      } else {
        u32 words[Format::kParts][kWidth / 2];
        UNROLL for (int i = 0; i < kWidth / 2; ++i)
          Format::split(words, i, vectors[pass].pair(i).x, vectors[pass].pair(i).y);
        UNROLL for (int part = 0; part < Format::kParts; ++part) {
          ptx::store_shared<kWidth / 2>(first + pass_offset(pass) + part * Tile::kPartBytes, words[part]);
        }
      }
    }
  }
};

#if HOPPER
// Calls visit(offset, box) for each TMA box of a kRows x kColumns tile of unconverted elements.
template <int kRows, int kColumns, class Element, class Visit>
INLINE void for_each_box(const TiledMatrix<Element>& source, Position at, Visit visit) {
  constexpr int kBoxColumns = 128 / sizeof(Element);
  const Position first = source.in_map(at);
  UNROLL for (int row = 0; row < kRows; row += kBoxRows) {
    UNROLL for (int column = 0; column < kColumns; column += kBoxColumns) {
      visit((column / kBoxColumns * kRows + row) * 128, first.moved(row, column));
    }
  }
}

// Called by one thread. Where a cluster's kBlocks blocks want the same tile, each fetches a share for all.
template <int kRows, int kColumns, int kBlocks = 1, class Element>
INLINE void load_boxes(u32 target, const TiledMatrix<Element>& source, Position at, u32 barrier) {
  ptx::expect_bytes(barrier, kRows * kColumns * sizeof(Element));
  for_each_box<kRows, kColumns>(source, at, [&](u32 offset, Position box) INLINE_LAMBDA {
    if constexpr (kBlocks == 1) {
      ptx::load_box(target + offset, source.map, box.column, box.row, box.head, box.batch, barrier);
    } else if (offset / (kBoxRows * 128) % kBlocks == blockIdx.x % kBlocks) {
      ptx::load_box_for_cluster<kBlocks>(target + offset, source.map, box.column, box.row, box.head, box.batch,
                                         barrier);
    }
  });
}
#endif

// The way for any strides, and for elements that must be split. The first loads are under way before the wait.
template <class Tile, class Element, class Wait>
INLINE void load_through_registers(Tile tile, const TiledMatrix<Element>& source, Position at, Wait wait_for_tile) {
  using Walk = SquareWalk<Element, Tile>;
  KEEP_ROLLED for (int square = 0; square < Walk::kSquares; ++square) {
    Vector<Element> vectors[Walk::kPasses];
    source.from(at.moved(Walk::row(square), Walk::column(square))).read_vectors(vectors, Walk::kRowStep);
    if (square == 0) wait_for_tile();
    Walk::store(tile, square, vectors);
  }
  ptx::fence_shared_stores();
}

// A quicker way for 16-bit elements at any strides, which takes 32 registers: a whole square is in flight at once.
template <class Tile, class Element>
INLINE void load_by_elements(Tile tile, const TiledMatrix<Element>& source, Position at) {
  using Walk = SquareWalk<Element, Tile>;
  constexpr int kWarpRows = kBoxRows / kWarpgroupWarps;
  KEEP_ROLLED for (int square = 0; square < Walk::kSquares; ++square) {
    const int row = square / Walk::kPanels * kBoxRows + warp_in_group() * kWarpRows;
    const int column = square % Walk::kPanels * kPanel + 2 * lane_index();
    const Region<Element> region = source.from(at.moved(row, column));
    u32 halves[2][kWarpRows];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int rows = half < region.columns ? region.rows : 0;
      const Element* element = region.at(0, half);
      UNROLL for (int i = 0; i < kWarpRows; ++i, element += region.row_stride)
        halves[half][i] = i < rows ? element->bits : 0;
    }
    const u32 first = tile.at(0, row, column);
    UNROLL for (int i = 0; i < kWarpRows; ++i) {
      const u32 pair = halves[0][i] | halves[1][i] << 16;
      ptx::store_shared<1>((first ^ i % 8 * 16) + i * 128, &pair);
    }
  }
  ptx::fence_shared_stores();
}

// Starts a load into a tile of a ring's stage. The stage's first load waits for it. The caller publishes it.
// kHasRegisters says that the loaders can afford load_by_elements.
template <int kBlocks = 1, bool kHasRegisters = false, class Tile, class Element>
INLINE void start_load(Tile tile, const TiledMatrix<Element>& source, Position at, const Vacancy& stage) {
  static_assert(kBlocks == 1 || (HOPPER && ALL_ALIGNED));
  using Walk = SquareWalk<Element, Tile>;
  const u32 barrier = stage.filled;
  const auto wait_for_tile = [&]() INLINE_LAMBDA {
    if (tile.base == stage.tile) stage.wait();
  };
  if constexpr (kIsNative<Element, typename Tile::Format>) {
#if HOPPER
    if (source.access() == Access::kBoxes) {
      wait_for_tile();
      if ((ALL_ALIGNED || uniform_warp_index() == 0) && ptx::is_elected()) {
        load_boxes<Tile::kRows, Tile::kColumns, kBlocks>(tile.base, source, at, barrier);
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
    if constexpr (kHasRegisters) {
      wait_for_tile();
      return load_by_elements(tile, source, at);
    }
  }
  load_through_registers(tile, source, at, wait_for_tile);
}
