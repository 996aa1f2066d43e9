// The float32 twin of ProductStream. The left factor lands as it is and is split in the registers of the warpgroup that
// multiplies it, so only the right one passes through the splitter.
#pragma once

#include "recurrent/kernels/splitter.cuh"
#include "tiles/product_stream.cuh"

// 64 of a landed tile's rows from `first` on, or of its columns, 64 deep.
template <bool kTransposed, int kRows, int kColumns>
INLINE Accumulator<kPanel> read_vectors(FloatTile<kRows, kColumns> tile, int first) {
  Accumulator<kPanel> values;
  UNROLL for (int i = 0; i < values.kCount; ++i) {
    const u32 vector = first + thread_row() + row_offset(i), depth = thread_column() + column_offset(i);
    values[i] = ptx::load_shared(kTransposed ? tile.at(depth, vector) : tile.at(vector, depth));
  }
  return values;
}

template <bool kTransposed, class Format, int kRows, int kColumns>
INLINE Accumulator<kPanel> read_vectors(SharedTile<Format, kRows, kColumns> tile, int first) {
  return read_tile(Operand<decltype(tile), kTransposed>{tile, first});
}

template <int kRows, int kColumns, int kBytesAvailable> struct FloatStream {
  using Format = OperandFormat<float>;
  template <bool kTransposed>
  using LeftSlab = FloatTile<kTransposed ? kPanel : kRows, kTransposed ? kRows : kPanel>;
  using RightSlab = SharedTile<Format, kColumns, kPanel>;
  static constexpr int kStageBytes = LeftSlab<false>::kBytes + RightSlab::kBytes;
  static constexpr int kStages = (kBytesAvailable - kFewestSlotBytes) / kStageBytes;
  static_assert(kStages >= 1);

  const Ring<LeftSlab<false>, kStages> lefts;
  const Ring<RightSlab, kStages> rights;
  Splitter<kBytesAvailable - kStages * kStageBytes> splitter;
  u32 left_turn = 0, right_turn = 0;

  INLINE explicit FloatStream(SharedArena& arena)
      : lefts(arena, kLandingWarps, kRows / kTileRows), rights(arena, kWarpgroupWarps, kRows / kTileRows),
        splitter(arena) {}

  template <Side kSide, bool kLeftTransposed, bool kRightTransposed>
  INLINE void load(Factor<float, kLeftTransposed> left, Factor<float, kRightTransposed> right, int slabs,
                   bool = false) {
    using Slab = typename Factor<float, kRightTransposed>::template Slab<Format, kColumns>;
    KEEP_ROLLED for (int slab = 0; slab < slabs; ++slab, ++right_turn) {
      if constexpr (kSide == Side::kLoading) land_left<kLeftTransposed>(left.source, left.slab(slab));
      splitter.template load<kSide>(Slab{rights[right_turn].base}, right.source, right.slab(slab),
                                    rights.vacancy(right_turn));
      if (slab + 1 < slabs) splitter.template prefetch<kSide, Slab>(right.source, right.slab(slab + 1));
    }
  }

  template <Side kSide> INLINE void load_partner(const TiledMatrix<float>& source, Position at) {
    KEEP_ROLLED for (int column = 0; column < kColumns && kSide == Side::kLoading; column += kPanel)
      land_left<false>(source, at.moved(0, column));
  }

  template <bool kLeftTransposed, bool kRightTransposed>
  INLINE void multiply(Accumulator<kColumns>& sums, int first_row, Factor<float, kLeftTransposed> left,
                       Factor<float, kRightTransposed>, int slabs, bool accumulates, bool = false) {
    using Slab = typename Factor<float, kRightTransposed>::template Slab<Format, kColumns>;
    const Region<float> region = left.source.matrix.from(left.at);
    const bool has_rows = first_row < (kLeftTransposed ? region.columns : region.rows);
    if (!accumulates) sums.clear();
    KEEP_ROLLED for (int slab = 0; slab < slabs; ++slab, ++right_turn) {
      if (has_rows) {
        const Fragments<Format, kPanel> rows(take_left<kLeftTransposed>(first_row));
        rights.wait_until_full(right_turn);
        start_sum<HOPPER ? kColumns : kPanel>(sums, rows,
                                              Operand<Slab, kRightTransposed>{{rights[right_turn].base}, 0});
      } else {
        lefts.wait_until_full(left_turn);
        lefts.release(left_turn++);
        rights.wait_until_full(right_turn);
      }
      rights.release(right_turn);
    }
  }

  INLINE RowDots dot(const Accumulator<kColumns>& sums, int first_row) {
    RowDots dots;
    UNROLL for (int first = 0; first < kColumns; first += kPanel)
      dots.add(sums.columns(first), take_left<false>(first_row));
    return dots;
  }

 private:
  template <bool kTransposed> INLINE void land_left(const TiledMatrix<float>& source, Position at) {
    land(LeftSlab<kTransposed>{lefts[left_turn].base}, source, at, lefts.vacancy(left_turn));
    ++left_turn;
  }

  template <bool kTransposed> INLINE Accumulator<kPanel> take_left(int first_row) {
    lefts.wait_until_full(left_turn);
    const auto values = read_vectors<kTransposed>(LeftSlab<kTransposed>{lefts[left_turn].base}, first_row);
    finish_reads();
    lefts.release(left_turn++);
    return values;
  }
};
