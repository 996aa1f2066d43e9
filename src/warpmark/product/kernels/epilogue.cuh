// The steps that follow a product, in order, on its float32 sums.
#pragma once

#include "tiles/activation.cuh"
#include "tiles/registers.cuh"

// Steps that add array kIndex, beside the functions of activation.cuh. A bias is the same in every row.
template <int kIndex> struct AddBias {};
template <int kIndex> struct AddMatrix {};

template <class Step> constexpr int kAddends = 0;
template <int kIndex> constexpr int kAddends<AddBias<kIndex>> = 1;
template <int kIndex> constexpr int kAddends<AddMatrix<kIndex>> = 1;

template <class Element, class... Steps> struct Epilogue {
  static constexpr int kArrays = greater(1, (kAddends<Steps> + ... + 0));

  Matrix<Element> addends[kArrays];

  INLINE float apply(Position at, float sum) const {
    ((sum = step(Steps(), at, sum)), ...);
    return sum;
  }
  template <class Result> INLINE void write_one(const Matrix<Result>& result, Position at, float sum) const {
    write_rounded(result.from(at).corner, apply(at, sum));
  }

  template <class Function> static INLINE float step(Function, Position, float sum) {
    return Function::template of<Element>(sum);
  }
  template <template <int> class Add, int kIndex> INLINE float step(Add<kIndex>, Position at, float sum) const {
    return sum + widen(*addends[kIndex].from(at).corner);
  }
};

// The same for a warpgroup's accumulator. Making one starts its reads, so that is done well before `write`.
template <class Epilogue, int kColumns> struct TileEpilogue;
template <class Element, class... Steps, int kColumns> struct TileEpilogue<Epilogue<Element, Steps...>, kColumns> {
  static constexpr int kHeld = kColumns / 32;  // values of a bias that each lane holds for its warp

  const Matrix<Element>* const addends;
  const Position at;
  Element biases[Epilogue<Element, Steps...>::kArrays][kHeld];

  INLINE TileEpilogue(const Epilogue<Element, Steps...>& steps, Position at) : addends(steps.addends), at(at) {
    (fetch(Steps()), ...);
  }

  template <class Writer, class Target>
  INLINE void write(Writer& writer, const Target& result, const Accumulator<kColumns>& sums) const {
    constexpr int kWidth = kColumns % Writer::kRoundColumns ? kPanel : Writer::kRoundColumns;
    UNROLL for (int first = 0; first < kColumns; first += kWidth) {
      Accumulator<kWidth> part = sums.template columns<kWidth>(first);
      (apply(Steps(), part, first), ...);
      writer.write(result, at.moved(0, first), part);
    }
  }

 private:
  // The next of a thread's values that lies in the same row.
  static INLINE constexpr int next_in_row(int i) { return i + (i % 2 ? 3 : 1); }

  template <class Function> INLINE void fetch(Function) {}

  template <int kIndex> INLINE void fetch(AddBias<kIndex>) {
    const Region<Element> region = addends[kIndex].from({at.batch, at.head, 0, at.column + lane_index()});
    UNROLL for (int i = 0; i < kHeld; ++i)
      biases[kIndex][i] = 32 * i < region.columns ? *region.at(0, 32 * i) : Element{};
  }

  template <int kIndex> INLINE void fetch(AddMatrix<kIndex>) {
    const Region<Element> region = addends[kIndex].from(at.moved(thread_row(), 0));
    constexpr int kLineWidth = 128 / sizeof(Element);
    UNROLL for (int row = 0; row < 16; row += 8) {
      const int column = lane_index() % 4 * kLineWidth;
      if (column < kColumns && region.holds(row, column)) ptx::prefetch_to_l2(region.at(row, column));
    }
  }

  template <class Function, class Part> static INLINE void apply(Function, Part& part, int) {
    UNROLL for (int i = 0; i < part.kCount; ++i) part[i] = Function::template of<Element>(part[i]);
  }

  template <int kIndex, class Part> INLINE void apply(AddBias<kIndex>, Part& part, int first) const {
    UNROLL for (int i = 0; i < part.kCount; i = next_in_row(i)) {
      const int column = first + column_offset(i);
      const float bias = __shfl_sync(~0u, widen(biases[kIndex][column / 32]), column % 32 + thread_column());
      part[i] += bias, part[i + 2] += bias;
    }
  }

  template <int kIndex, class Part> INLINE void apply(AddMatrix<kIndex>, Part& part, int first) const {
    const Region<Element> region = addends[kIndex].from(at.moved(thread_row(), first + thread_column()));
    UNROLL for (int half = 0; half < 2; ++half) {
      const int columns = 8 * half < region.rows ? region.columns : 0;
      const Element* row = region.at(8 * half, 0);
      if (region.has_vectors) {
        UNROLL for (int i = 2 * half; i < part.kCount; i += 4) {
          const float2 pair = read_pair(row + column_offset(i), column_offset(i) < columns);
          part[i] += pair.x, part[i + 1] += pair.y;
        }
      } else {
        UNROLL for (int i = 2 * half; i < part.kCount; i = next_in_row(i)) {
          part[i] += column_offset(i) < columns ? widen(row[column_offset(i) * region.column_stride]) : 0.f;
        }
      }
    }
  }

  static INLINE float2 read_pair(const Element* source, bool is_inside) {
    if constexpr (kSame<Element, float>) return is_inside ? *reinterpret_cast<const float2*>(source) : float2{};
    else return unpack<Element>(is_inside ? *reinterpret_cast<const u32*>(source) : 0);
  }
};
