// The main loop of a matrix product: one warpgroup loads 64-deep slabs and one or two multiply them, 64 rows each.
// Both sides make the same calls in the same order, so a kernel may chain terms and tiles without a pause.
#pragma once

#include "tiles/load.cuh"
#include "tiles/multiply.cuh"

constexpr int kProductRows = 2 * kTileRows;

// One factor of a product, from a position on. Its vectors are its rows, or if transposed its columns.
template <class Element, bool kTransposed> struct Factor {
  const TiledMatrix<Element>& source;
  Position at;

  template <class Format, int kVectors>
  using Slab = SharedTile<Format, kTransposed ? kPanel : kVectors, kTransposed ? kVectors : kPanel>;

  INLINE Position slab(int index) const {
    return kTransposed ? at.moved(index * kPanel, 0) : at.moved(0, index * kPanel);
  }
};

// The kBlocks blocks of a cluster take the same right factor, and share its loads.
template <class Format_, int kColumns, int kBytesAvailable, int kRows = kProductRows, int kBlocks = 1>
struct ProductStream {
  using Format = Format_;
  using LeftSlab = SharedTile<Format, kRows, kPanel>;
  using Stage = SharedTile<Format, kRows + kColumns, kPanel>;
  static constexpr int kStages = lesser(kRows == kProductRows ? 6 : 12, kBytesAvailable / Stage::kBytes);
  static constexpr int kLead = lesser(3, kStages - 1), kLeadBarrier = 1;
  static_assert(kStages >= 1 && Format::kParts == 1);

  Ring<Stage, kStages, kBlocks> ring;
  u32 turn = 0;

  INLINE explicit ProductStream(SharedArena& arena) : ring(arena, kLoaderWarps<Format>, kRows / kTileRows) {}

  // With `is_square` the two factors are one, and it is loaded once.
  template <class Left, class Right> INLINE void load(Left left, Right right, int slabs, bool is_square = false) {
    KEEP_ROLLED for (int slab = 0; slab < slabs; ++slab, ++turn) {
      const auto left_slab = left_tile<Left>();
      const auto right_slab = right_tile<Right>();
      start_load<1, true>(left_slab, left.source, left.slab(slab), ring.vacancy(turn));
      if (!is_square) start_load<kBlocks, true>(right_slab, right.source, right.slab(slab), ring.vacancy(turn));
      ring.vacancy(turn).publish();
    }
  }

  // Forms this warpgroup's rows, from `first_row` on, of the product that `load` brings in.
  // With kStaggers the first warpgroup ends some slabs ahead, so that the tensor cores idle less during epilogues.
  template <bool kStaggers = false, bool kLeftTransposed, bool kRightTransposed, class LeftElement, class RightElement>
  INLINE void multiply(Accumulator<kColumns>& sums, int first_row, Factor<LeftElement, kLeftTransposed> left,
                       Factor<RightElement, kRightTransposed> right, int slabs, bool accumulates,
                       bool is_square = false) {
    // A slab is released one turn late, so that the tensor cores always have the next one queued.
    if (!HOPPER && !accumulates) sums.clear();
    KEEP_ROLLED for (int slab = 0; slab < slabs; ++slab, ++turn) {
      const Operand<decltype(left_tile<decltype(left)>()), kLeftTransposed> a{left_tile<decltype(left)>(), first_row};
      const Operand<decltype(right_tile<decltype(right)>()), kRightTransposed> b{
          {is_square ? a.tile.base : right_tile<decltype(right)>().base}, 0};
      ring.wait_until_full(turn);
      if constexpr (HOPPER) {
        // With no more slabs than stages, the first warpgroup could signal twice before the second has waited.
        const bool meets = kStaggers && slabs > kStages && slab == slabs - (first_row ? kLead : 1);
        if (meets && first_row) ptx::sync_threads(kLeadBarrier, 2 * kWarpgroupThreads);
        start_product(sums, a, b, accumulates || slab > 0);
        if (meets && !first_row) ptx::signal_threads(kLeadBarrier, 2 * kWarpgroupThreads);
        finish_products<1>();
        if (slab > 0) ring.release(turn - 1);
      } else {
        start_sum(sums, a, b);
        ring.release(turn);
      }
    }
    if constexpr (HOPPER) {
      finish_products(sums);
      ring.release(turn - 1);
    }
  }

  // Brings in a tile of the result's size, for `dot`.
  template <class Element> INLINE void load_partner(const TiledMatrix<Element>& source, Position at) {
    KEEP_ROLLED for (int column = 0; column < kColumns; column += kPanel, ++turn) {
      start_load(LeftSlab{ring[turn].base}, source, at.moved(0, column), ring.vacancy(turn));
      ring.vacancy(turn).publish();
    }
  }

  INLINE RowDots dot(const Accumulator<kColumns>& sums, int first_row) {
    RowDots dots;
    UNROLL for (int panel = 0; panel < kColumns / kPanel; ++panel, ++turn) {
      ring.wait_until_full(turn);
      dots.add(sums.columns(panel * kPanel), read_tile(rows_of(LeftSlab{ring[turn].base}, first_row)));
      finish_reads();
      ring.release(turn);
    }
    return dots;
  }

 private:
  template <class Left> INLINE typename Left::template Slab<Format, kRows> left_tile() const {
    return {ring[turn].base};
  }
  template <class Right> INLINE typename Right::template Slab<Format, kColumns> right_tile() const {
    return {ring[turn].base + LeftSlab::kBytes};
  }
};
