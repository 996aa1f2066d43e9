// Tiles of 64 rows held in a warpgroup's registers, 16 rows to a warp. wgmma and mma.sync share this layout.
#pragma once

#include "tiles/matrix.cuh"
#include "tiles/shared.cuh"

constexpr int kTileRows = 64;

// A thread's value i lies at (thread_row() + row_offset(i), thread_column() + column_offset(i)).
INLINE int thread_row() { return warp_in_group() * 16 + lane_index() / 4; }
INLINE int thread_column() { return lane_index() % 4 * 2; }
INLINE constexpr int row_half(int i) { return i / 2 % 2; }
INLINE constexpr int row_offset(int i) { return row_half(i) * 8; }
INLINE constexpr int column_offset(int i) { return i / 4 * 8 + i % 2; }

// Over the four lanes that share a row.
INLINE float sum_over_row(float value) {
  UNROLL for (int bit = 1; bit < 4; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
}

template <int kColumns_> struct Accumulator {
  static constexpr int kColumns = kColumns_, kCount = kColumns / 2;
  float values[kCount];

  INLINE float& operator[](int i) { return values[i]; }
  INLINE float operator[](int i) const { return values[i]; }

  INLINE void clear() {
    UNROLL for (int i = 0; i < kCount; ++i) values[i] = 0.f;
  }

  INLINE void scale_rows(const float (&factors)[2]) {
    UNROLL for (int i = 0; i < kCount; ++i) values[i] *= factors[row_half(i)];
  }

  template <int kWidth = kPanel> INLINE Accumulator<kWidth> columns(int first) const {
    Accumulator<kWidth> part;
    UNROLL for (int i = 0; i < part.kCount; ++i) part[i] = values[first / 2 + i];
    return part;
  }

  INLINE void read(const Matrix<float>& source, Position at) {
    clear();
    if (source.exists()) visit(source, at, [&](int i, const float* element) INLINE_LAMBDA { values[i] = *element; });
  }

  INLINE void write(const Matrix<float>& target, Position at) const {
    if (target.exists()) visit(target, at, [&](int i, float* element) INLINE_LAMBDA { *element = values[i]; });
  }

  // Calls action(i, element) for each of this thread's values that lies inside the matrix.
  template <class Action> static INLINE void visit(const Matrix<float>& matrix, Position at, Action action) {
    const Region<float> region = matrix.from(at.moved(thread_row(), thread_column()));
    UNROLL for (int first = 0; first < 4; ++first) {
      const int columns = row_offset(first) < region.rows ? region.columns : 0;
      float* element = region.at(row_offset(first), column_offset(first));
      UNROLL for (int i = first; i < kCount; i += 4, element += 8 * region.column_stride) {
        if (column_offset(i) < columns) action(i, element);
      }
    }
  }
};

// The first operand of a product. Word i of each part holds an accumulator's values 2i and 2i + 1.
template <class Format_, int kDepth_> struct Fragments {
  using Format = Format_;
  static constexpr bool kInRegisters = true, kTransposed = false;
  static constexpr int kDepth = kDepth_, kWords = kDepth / 4;
  u32 words[Format::kParts][kWords];

  INLINE explicit Fragments(const Accumulator<kDepth>& source) {
    UNROLL for (int i = 0; i < kWords; ++i) Format::split(words, i, source[2 * i], source[2 * i + 1]);
  }

  template <class Tile, bool kByColumns> INLINE explicit Fragments(Operand<Tile, kByColumns> source) {
    UNROLL for (int part = 0; part < Format::kParts; ++part) {
      UNROLL for (int depth = 0; depth < kDepth; depth += 16) {
        ptx::load_matrices<kByColumns>(&words[part][depth / 4],
                                       source.matrix_address(part, warp_in_group() * 16, depth));
      }
    }
  }

  INLINE Accumulator<kDepth> widened() const {
    Accumulator<kDepth> result;
    UNROLL for (int i = 0; i < kWords; ++i) {
      const float2 pair = Format::join(words, i);
      result[2 * i] = pair.x;
      result[2 * i + 1] = pair.y;
    }
    return result;
  }

  // Writes this warp's 16 rows into a tile, from (row, column) on.
  template <class Tile> INLINE void store_warp_rows(Tile tile, int row, int column) const {
    UNROLL for (int part = 0; part < Format::kParts; ++part) {
#if HOPPER
      UNROLL for (int depth = 0; depth < kDepth; depth += 16) {
        ptx::store_matrices(rows_of(tile).matrix_address(part, row, column + depth), &words[part][depth / 4]);
      }
#else
      UNROLL for (int i = 0; i < kWords; ++i) {
        const u32 address = tile.at(part, row + lane_index() / 4 + row_offset(2 * i),
                                    column + thread_column() + column_offset(2 * i));
        ptx::store_shared<1>(address, &words[part][i]);
      }
#endif
    }
  }
};

// 64 vectors of a tile, as float32 rows.
template <class Source> INLINE Accumulator<Source::kDepth> read_tile(Source source) {
  return Fragments<typename Source::Format, Source::kDepth>(source).widened();
}

// This thread's share of the dot products of matching rows, for its two rows.
struct RowDots {
  float halves[2] = {};

  template <int kColumns> INLINE void add(const Accumulator<kColumns>& a, const Accumulator<kColumns>& b) {
    UNROLL for (int i = 0; i < a.kCount; ++i) halves[row_half(i)] = fmaf(a[i], b[i], halves[row_half(i)]);
  }
  INLINE float weighted(float upper, float lower) const { return upper * halves[0] + lower * halves[1]; }
  INLINE float total() const { return halves[0] + halves[1]; }
};
