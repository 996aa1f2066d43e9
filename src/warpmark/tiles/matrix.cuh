// Arrays in global memory, as runtime/params.py packs them: a matrix for each batch and head.
#pragma once

#include "tiles/format.cuh"

// The widest way to reach a matrix. Vectors need rows of whole, aligned 16-byte pieces; boxes are TMA's.
enum class Access : int { kElements, kVectors, kBoxes };

struct Position {
  int batch, head, row, column;
  INLINE Position moved(int rows, int columns) const { return {batch, head, row + rows, column + columns}; }
};

// Sixteen bytes of one row.
template <class Element> struct alignas(16) Vector {
  static constexpr int kWidth = 16 / sizeof(Element);
  u32 words[4];

  INLINE float2 pair(int index) const {
    if constexpr (kWidth == 4) return {__uint_as_float(words[2 * index]), __uint_as_float(words[2 * index + 1])};
    else return unpack<Element>(words[index]);
  }

  INLINE float operator[](int index) const { return index % 2 ? pair(index / 2).y : pair(index / 2).x; }

  INLINE void add_to(float* sums) const {
    UNROLL for (int i = 0; i < kWidth / 2; ++i) {
      sums[2 * i] += pair(i).x;
      sums[2 * i + 1] += pair(i).y;
    }
  }

  INLINE float dot(const Vector& other) const {
    float sum = 0.f;
    UNROLL for (int i = 0; i < kWidth / 2; ++i) sum += pair(i).x * other.pair(i).x + pair(i).y * other.pair(i).y;
    return sum;
  }

  // Drops the first element and appends `bits`. Loops over elements can then stay rolled, which keeps the code
  // for odd layouts small.
  INLINE void shift_in(u32 bits) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 next = i < 3 ? words[i + 1] : bits;
      words[i] = kWidth == 4 ? next : words[i] >> 16 | next << 16;
    }
  }

  static INLINE Vector rounded(const float* values) {
    Vector vector;
    UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (kWidth == 4) vector.words[i] = __float_as_uint(values[i]);
      else vector.words[i] = ptx::pack<Element>(values[2 * i], values[2 * i + 1]);
    }
    return vector;
  }
};

template <class Element> INLINE void write_rounded(Element* target, float value) {
  if constexpr (kSame<Element, float>) *target = value;
  else target->bits = ptx::pack<Element>(value, 0.f);
}

// What lies below and to the right of a position. Reads past its edges give zeros, and writes there are dropped.
template <class Element> struct Region {
  using Bits = typename Choose<sizeof(Element) == 4, u32, u16>::Type;
  static constexpr int kWidth = Vector<Element>::kWidth;

  Element* corner;
  i64 row_stride, column_stride;
  int rows, columns;
  bool has_vectors;

  INLINE bool holds(int row, int column) const { return row < rows && column < columns; }
  INLINE Element* at(int row, int column) const { return corner + row * row_stride + column * column_stride; }
  INLINE float read(int row, int column) const { return holds(row, column) ? widen(*at(row, column)) : 0.f; }
  INLINE Region transposed() const { return {corner, column_stride, row_stride, columns, rows, false}; }

  // Reads a vector from each of kCount rows, with all loads in flight together.
  template <bool kReadsOnce = false, int kCount>
  INLINE void read_vectors(Vector<Element> (&vectors)[kCount], int row_step) const {
    UNROLL for (int i = 0; i < kCount; ++i) vectors[i] = {};
    const i64 step = row_step * row_stride;
    if (has_vectors) {
      const Element* source = corner;
      UNROLL for (int i = 0; i < kCount; ++i, source += step) {
        if (!holds(i * row_step, 0)) continue;
        if constexpr (kReadsOnce) ptx::load_global_once(vectors[i].words, source);
        else vectors[i] = *reinterpret_cast<const Vector<Element>*>(source);
      }
      return;
    }
    KEEP_ROLLED for (int column = 0; column < kWidth; ++column) {
      const Element* source = at(0, column);
      UNROLL for (int i = 0; i < kCount; ++i, source += step) {
        vectors[i].shift_in(holds(i * row_step, column) ? *reinterpret_cast<const Bits*>(source) : 0);
      }
    }
  }

  INLINE Vector<Element> read_vector() const {
    Vector<Element> vectors[1];
    read_vectors(vectors, 0);
    return vectors[0];
  }

  INLINE void write_vector(Vector<Element> vector, int row = 0) const {
    if (!holds(row, 0)) return;
    if (has_vectors) return ptx::store_global(at(row, 0), vector.words);
    KEEP_ROLLED for (int column = 0; column < lesser(kWidth, columns); ++column, vector.shift_in(0)) {
      *reinterpret_cast<Bits*>(at(row, column)) = vector.words[0];
    }
  }
};

// An array that was left out has no rows, so it reads as zeros and drops what is written.
template <class Element> struct Matrix {
  Element* data;
  i64 batch_stride, head_stride, row_stride, column_stride;
  int rows, columns;
  Access access;

  INLINE bool exists() const { return rows > 0; }

  INLINE Region<Element> from(Position at) const {
    const i64 offset =
        at.batch * batch_stride + at.head * head_stride + at.row * row_stride + at.column * column_stride;
    return {data + offset, row_stride, column_stride, rows - at.row, columns - at.column, access != Access::kElements};
  }
};

// A matrix that moves to or from shared memory. Its tensor map is valid with Access::kBoxes. ALL_ALIGNED is 1
// in kernels that get only such matrices: code that never runs still crowds the instruction cache.
template <class Element> struct alignas(64) TiledMatrix {
  u64 map[16];
  Matrix<Element> matrix;

  INLINE Access access() const { return !ALL_ALIGNED ? matrix.access : HOPPER ? Access::kBoxes : Access::kVectors; }

  INLINE Region<Element> from(Position at) const {
    Region<Element> region = matrix.from(at);
    if (ALL_ALIGNED) region.has_vectors = true, region.column_stride = 1;
    return region;
  }

  // The map has one entry along a broadcast dimension.
  INLINE Position in_map(Position at) const {
    return {matrix.batch_stride ? at.batch : 0, matrix.head_stride ? at.head : 0, at.row, at.column};
  }
};
