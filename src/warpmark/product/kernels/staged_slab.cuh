// Brings an operand's slabs, at any alignment, into shared memory through a warpgroup's registers, as 16-bit numbers.
#pragma once

#include "tiles/matrix.cuh"

// Rows are padded by 16 bytes, so that ldmatrix meets no bank conflicts at any width.
template <class Format_, int kRows_, int kColumns_> struct PaddedTile {
  using Format = Format_;
  static constexpr int kRows = kRows_, kColumns = kColumns_, kRowBytes = 2 * kColumns + 16;
  static constexpr int kBytes = Format::kParts * kRows * kRowBytes;

  u32 base;

  INLINE u32 at(int part, u32 row, u32 column) const { return base + (part * kRows + row) * kRowBytes + 2 * column; }
};

// Cuts float32 values into three bfloat16 parts. That is exact, except for infinities, NaN and values under 2^-110.
struct Cutter {
  u32 remainders = 0, largest_pair = 0;

  template <int kWords> INLINE void cut(u32 (&words)[3][kWords], int index, u32 low, u32 high) {
    UNROLL for (int part = 0; part < 3; ++part) {
      if (part > 0) low = without_upper_half(low), high = without_upper_half(high);
      words[part][index] = __byte_perm(low, high, 0x7632);
    }
    remainders |= low | high;
    largest_pair = ptx::greater_sizes(largest_pair, words[0][index]);
  }

  INLINE bool was_exact() const { return (remainders & 0xffff) == 0; }
  INLINE float largest() const {
    const float2 pair = unpack<bfloat16>(largest_pair);
    return fmaxf(fabsf(pair.x), fabsf(pair.y));
  }

 private:
  static INLINE u32 without_upper_half(u32 bits) {
    return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & 0xffff0000u));
  }
};

// A thread takes a vector or two elements from each of several rows, in loads of kLoadWidth elements. The operand's
// columns are neighbours in memory.
template <class Element, class Tile, bool kTransposed, int kLoadWidth> struct StagedSlab {
  static constexpr int kWidth = greater(kLoadWidth, 2), kLoads = kWidth / kLoadWidth;
  static constexpr int kRowStep = kWarpgroupThreads * kWidth / Tile::kColumns, kPasses = Tile::kRows / kRowStep;
  static_assert(kPasses > 0);

  static constexpr int kLoadBytes = kLoadWidth * sizeof(Element);
  struct alignas(greater(kLoadBytes, 4)) Held {
    u32 words[divide_up(kLoadBytes, 4)];
  };

  const Matrix<Element>& source;
  const Element* next = nullptr;
  int vectors_left = 0;
  Held held[kPasses][kLoads];

  static INLINE int row() { return threadIdx.x * kWidth / Tile::kColumns; }
  static INLINE int column() { return threadIdx.x * kWidth % Tile::kColumns; }

  INLINE void move_to(Position at) {
    next = source.from(at.moved(row(), 0)).corner + column();
    vectors_left = kTransposed ? source.columns - at.column : source.rows - at.row;
  }

  INLINE void read_next(int depth_left) {
    const int rows = kTransposed ? depth_left : vectors_left, columns = kTransposed ? vectors_left : depth_left;
    if (kWidth == 2 && rows >= Tile::kRows && columns >= Tile::kColumns) read<false>(0, 0);
    else read<true>(rows - row(), columns - column());
    next += kTransposed ? Tile::kRows * source.row_stride : Tile::kColumns;
  }

  template <bool kAtEdge> INLINE void read(int rows, int columns) {
    const Element* element = next;
    UNROLL for (int pass = 0; pass < kPasses; ++pass, element += kRowStep * source.row_stride) {
      UNROLL for (int i = 0; i < kLoads; ++i) {
        held[pass][i] = {};
        if (kAtEdge && pass * kRowStep >= (i < columns ? rows : 0)) continue;
        if constexpr (kLoadBytes == 2) held[pass][i] = {element[i].bits};
        else held[pass][i] = *reinterpret_cast<const Held*>(element + i);
      }
    }
  }

  INLINE void store(Tile tile, Cutter& cutter) const {
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const u32 *const low = held[pass][0].words, *const high = kLoads == 2 ? held[pass][kLoads - 1].words : low + 1;
      u32 words[Tile::Format::kParts][kWidth / 2];
      UNROLL for (int i = 0; i < kWidth / 2; ++i) {
        if constexpr (kSame<Element, float>) cutter.cut(words, i, low[2 * i], high[2 * i]);
        else words[0][i] = kLoads == 2 ? __byte_perm(*low, *high, 0x5410) : low[i];
      }
      UNROLL for (int part = 0; part < Tile::Format::kParts; ++part)
        ptx::store_shared<kWidth / 2>(tile.at(part, row() + pass * kRowStep, column()), words[part]);
    }
  }
};
