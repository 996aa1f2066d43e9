// Brings float32 elements into tiles of three bfloat16 parts. A tile has any multiple of 16 columns, and the rest of
// its last panel holds anything.
#pragma once

#include "recurrent/kernels/crew.cuh"
#include "tiles/float_tile.cuh"

using FloatBox = FloatTile<kBoxRows, kPanel / 2>;
constexpr int kFewestSlotBytes = HOPPER ? 2 * FloatBox::kBytes : 0;

// A thread takes eight elements of every 16 columns of a box, and neighbouring threads take neighbouring rows.
template <class Tile> struct BoxWalk {
  using Share = Vector<float>[4];
  static constexpr u32 kRowBoxes = divide_up(Tile::kColumns, FloatBox::kColumns);
  static constexpr u32 kBoxes = Tile::kRows / kBoxRows * kRowBoxes;

  static INLINE int first_row(u32 box) { return box / kRowBoxes * kBoxRows; }
  static INLINE int first_column(u32 box) { return box % kRowBoxes * FloatBox::kColumns; }
  static INLINE int row() { return thread_in_group() % 8 + thread_in_group() / 16 * 8; }
  static INLINE int column(int vector) { return vector / 2 * 16 + (thread_in_group() & 8) + vector % 2 * 4; }

  // Fills a stage from `read(share, box)`.
  template <class Read> static INLINE void split(Tile tile, const Vacancy& stage, Read read) {
    KEEP_ROLLED for (u32 box = 0; box < kBoxes; ++box) {
      Share share;
      read(share, box);
      if (box == 0) stage.wait();
      store(tile, box, share, 0);
      if (Tile::kColumns % FloatBox::kColumns == 0 || box % kRowBoxes + 1 < kRowBoxes) store(tile, box, share, 2);
    }
    ptx::fence_shared_stores();
    stage.publish();
  }

 private:
  static INLINE void store(Tile tile, u32 box, const Share& share, int first) {
    using Split = typename Tile::Format;
    u32 words[Split::kParts][4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const float2 pair = share[first + i / 2].pair(i % 2);
      Split::split(words, i, pair.x, pair.y);
    }
    UNROLL for (int part = 0; part < Split::kParts; ++part)
      ptx::store_shared<4>(tile.at(part, first_row(box) + row(), first_column(box) + column(first)), words[part]);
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
  INLINE void load(Tile tile, const TiledMatrix<float>& source, Position at, const Vacancy& stage) {
    using Walk = BoxWalk<Tile>;
    if constexpr (kSide == Side::kLoading) {
      KEEP_ROLLED for (u32 box = 0; box < Walk::kBoxes; ++box, ++turn)
        land(slots[turn], source, at.moved(Walk::first_row(box), Walk::first_column(box)), slots.vacancy(turn));
    } else {
      Walk::split(tile, stage, [&](typename Walk::Share& share, u32) INLINE_LAMBDA {
        slots.wait_until_full(turn);
        UNROLL for (int i = 0; i < 4; ++i)
          ptx::load_shared(share[i].words, slots[turn].at(Walk::row(), Walk::column(i)));
        finish_reads();
        slots.release(turn++);
      });
    }
  }

  // With few boxes in flight, L2 must have a tile some time before it is loaded.
  template <Side kSide, class Tile> static INLINE void prefetch(const TiledMatrix<float>& source, Position at) {
    if constexpr (kSide == Side::kSplitting || kSlots >= 6) return;
    if (source.access() == Access::kBoxes && (ALL_ALIGNED || uniform_warp_index() == 0) && ptx::is_elected()) {
      for_each_box<Tile::kRows, Tile::kColumns>(source, at, [&](u32, Position box) INLINE_LAMBDA {
        ptx::prefetch_box(source.map, box.column, box.row, box.head, box.batch);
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
  INLINE void load(Tile tile, const TiledMatrix<float>& source, Position at, const Vacancy& stage) {
    using Walk = BoxWalk<Tile>;
    Walk::split(tile, stage, [&](typename Walk::Share& share, u32 box) INLINE_LAMBDA {
      const Position first = at.moved(Walk::first_row(box) + Walk::row(), Walk::first_column(box));
      UNROLL for (int i = 0; i < 4; ++i) share[i] = source.from(first.moved(0, Walk::column(i))).read_vector();
    });
  }

  template <Side, class Tile> static INLINE void prefetch(const TiledMatrix<float>& source, Position at) {
    using Walk = BoxWalk<Tile>;
    const Region<float> region = source.from(at);
    KEEP_ROLLED for (u32 line = thread_in_group(); line < Walk::kBoxes * kBoxRows; line += kWarpgroupThreads) {
      const int row = Walk::first_row(line / kBoxRows) + line % kBoxRows, column = Walk::first_column(line / kBoxRows);
      if (region.holds(row, column)) ptx::prefetch_to_l2(region.at(row, column));
    }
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
