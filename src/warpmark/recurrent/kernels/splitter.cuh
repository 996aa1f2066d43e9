// Brings float32 elements into tiles of three bfloat16 parts. Only a tile's first `columns` are filled, a multiple of
// 16, and the rest holds anything.
#pragma once

#include "recurrent/kernels/crew.cuh"
#include "tiles/float_tile.cuh"

using FloatBox = FloatTile<kBoxRows, kPanel / 2>;
constexpr int kFewestSlotBytes = HOPPER ? 2 * FloatBox::kBytes : 0;

// Calls visit(row, column) for each box of a tile. The loops stay rolled, as splitting takes much code.
template <class Tile, class Visit> INLINE void for_each_float_box(int columns, Visit visit) {
  KEEP_ROLLED for (int row = 0; row < Tile::kRows; row += FloatBox::kRows) {
    KEEP_ROLLED for (int column = 0; column < columns; column += FloatBox::kColumns) visit(row, column);
  }
}

// A thread takes eight elements of every 16 columns of a box, and neighbouring threads take neighbouring rows.
struct BoxShare {
  Vector<float> vectors[4];

  static INLINE int row() { return thread_in_group() % 8 + thread_in_group() / 16 * 8; }
  static INLINE int column(int vector) { return vector / 2 * 16 + (thread_in_group() & 8) + vector % 2 * 4; }

  template <class Tile> INLINE void split_into(Tile tile, int first_row, int first_column, int columns) const {
    using Split = typename Tile::Format;
    UNROLL for (int first = 0; first < 4; first += 2) {
      if (first > 0 && first_column + 16 >= columns) break;
      u32 words[Split::kParts][4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const float2 pair = vectors[first + i / 2].pair(i % 2);
        Split::split(words, i, pair.x, pair.y);
      }
      UNROLL for (int part = 0; part < Split::kParts; ++part)
        ptx::store_shared<4>(tile.at(part, first_row + row(), first_column + column(first)), words[part]);
    }
  }
};

#if HOPPER
// The loading warpgroup lands boxes in a ring of slots, and the splitting one takes them. Both make the same calls.
template <int kBytesAvailable> struct Splitter {
  static constexpr int kSlots = lesser(8, kBytesAvailable / FloatBox::kBytes);

  const Ring<FloatBox, kSlots> slots;
  u32 turn = 0;

  INLINE explicit Splitter(SharedArena& arena) : slots(arena, kLandingWarps, 1) {}

  template <Side kSide, class Tile>
  INLINE void load(Tile tile, const TiledMatrix<float>& source, Position at, const Vacancy& stage,
                   int columns = Tile::kColumns) {
    for_each_float_box<Tile>(columns, [&](int row, int column) INLINE_LAMBDA {
      if constexpr (kSide == Side::kLoading) {
        land(slots[turn], source, at.moved(row, column), slots.vacancy(turn));
      } else {
        // A slot that can be spared waits for the stores, which need what was read and so no fence.
        constexpr bool kReleasesEarly = kSlots < 4;
        BoxShare share;
        slots.wait_until_full(turn);
        UNROLL for (int i = 0; i < 4; ++i)
          ptx::load_shared(share.vectors[i].words, slots[turn].at(share.row(), share.column(i)));
        if constexpr (kReleasesEarly) finish_reads(), slots.release(turn);
        if (row + column == 0) stage.wait();
        share.split_into(tile, row, column, columns);
        if constexpr (!kReleasesEarly) slots.release(turn);
      }
      ++turn;
    });
    if constexpr (kSide == Side::kSplitting) ptx::fence_shared_stores(), stage.publish();
  }

  // With few boxes in flight, L2 must have a tile some time before it is loaded.
  template <Side kSide, class Tile>
  static INLINE void prefetch(const TiledMatrix<float>& source, Position at, int columns = Tile::kColumns) {
    if constexpr (kSide == Side::kSplitting || kSlots >= 6) return;
    if (source.access() == Access::kBoxes && (ALL_ALIGNED || uniform_warp_index() == 0) && ptx::is_elected()) {
      const Position first = source.in_map(at);
      for_each_float_box<Tile>(columns, [&](int row, int column) INLINE_LAMBDA {
        ptx::prefetch_box(source.map, first.column + column, first.row + row, first.head, first.batch);
      });
    }
    __syncwarp();
  }
};
#else
// There is no room for slots, so the loading warpgroup splits the elements on their way from global memory.
template <int> struct Splitter {
  INLINE explicit Splitter(SharedArena&) {}

  template <Side, class Tile>
  INLINE void load(Tile tile, const TiledMatrix<float>& source, Position at, const Vacancy& stage,
                   int columns = Tile::kColumns) {
    for_each_float_box<Tile>(columns, [&](int row, int column) INLINE_LAMBDA {
      BoxShare share;
      UNROLL for (int i = 0; i < 4; ++i)
        share.vectors[i] = source.from(at.moved(row + share.row(), column + share.column(i))).read_vector();
      if (row + column == 0) stage.wait();
      share.split_into(tile, row, column, columns);
    });
    stage.publish();
  }

  template <Side, class Tile>
  static INLINE void prefetch(const TiledMatrix<float>& source, Position at, int columns = Tile::kColumns) {
    const Region<float> region = source.from(at.moved(thread_in_group(), 0));
    for_each_float_box<Tile>(columns, [&](int row, int column) INLINE_LAMBDA {
      if (thread_in_group() < FloatBox::kRows && region.holds(row, column)) ptx::prefetch_to_l2(region.at(row, column));
    });
  }
};
#endif

// For a member that a variant does without.
struct Nothing {
  static constexpr int kBytes = 0;
  INLINE explicit Nothing(SharedArena&) {}
};

// 16-bit elements are operands as they are.
template <class Element, int kBytesAvailable>
using SplitterFor = typename Choose<kSame<Element, float>, Splitter<kBytesAvailable>, Nothing>::Type;
