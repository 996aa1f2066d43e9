// Scores and states can leave float16's range at either end. So as float16 operands they count in a unit: a power of
// two that puts the largest of a group just under 2^14. With any other operands the unit is one, and folds away.
#pragma once

#include "tiles/store.cuh"

template <class Element> constexpr bool kHasUnits = kSame<Element, float16>;
constexpr float kLeastUnit = 0x1p-126f;
constexpr int kUnitSide = 2 * kTileRows;  // of the squares that share a unit in global memory

INLINE float power_of_two_in(float size) { return __uint_as_float(__float_as_uint(size) & 0x7f800000u); }
INLINE float inverse_of(float unit) { return __uint_as_float((254u << 23) - __float_as_uint(unit)); }
INLINE float largest_in_warp(float size) { return __uint_as_float(ptx::greatest_in_warp(__float_as_uint(size))); }

template <int kColumns> INLINE Accumulator<kColumns> scaled(Accumulator<kColumns> values, float factor) {
  values.scale_rows({factor, factor});
  return values;
}

// The unit of a warp's 16 rows. An infinity among them makes it infinite, and so spoils them all.
template <class Element, int kColumns>
INLINE float unit_in_warp(const Accumulator<kColumns>& values, float least = kLeastUnit) {
  if constexpr (!kHasUnits<Element>) return 1.f;
  float peaks[4] = {};
  UNROLL for (int i = 0; i < values.kCount; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], fabsf(values[i]));
  const float peak = largest_in_warp(fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])));
  return fmaxf(power_of_two_in(peak) * 0x1p-13f, least);
}

// The unit of sums that stay in the tensor cores' accumulators: that of the operand which is added next.
template <class Element> struct RunningUnit {
  float size, largest;

  INLINE explicit RunningUnit(float first = 1.f) : size(first), largest(first) {}

  // Returns what multiplies the sums by `carry` and brings them to the new unit. Lest they overflow, that is larger
  // than the one wanted where the operand is too small to matter.
  INLINE float move_to(float wanted, float carry = 1.f) {
    if constexpr (!kHasUnits<Element>) return carry;
    const double old = size;
    largest = fmaxf(largest * fabsf(carry), wanted);
    size = fmaxf(wanted, power_of_two_in(largest * 0x1p-64f));
    return old * carry * inverse_of(size);
  }
};

// Scores or states in global memory, with a unit for each square of them.
template <class Element> struct StoredTiles {
  TiledMatrix<Element> values;
  Matrix<float> units;

  INLINE bool exists() const { return values.matrix.exists(); }
  INLINE Region<float> units_from(Position at) const {
    return units.from({at.batch, at.head, at.row / kUnitSide, at.column / kUnitSide});
  }
  INLINE float unit_at(Position at) const { return kHasUnits<Element> ? units_from(at).read(0, 0) : 1.f; }
};

// Writes any multiple of 16 columns, times a factor. What fills the last box is zeros, which the target must not hold.
template <int kFirst = 0, class Element, int kWarpgroups, int kColumns>
INLINE void write_scaled(TileWriter<Element, kWarpgroups>& writer, const TiledMatrix<Element>& target, Position at,
                         const Accumulator<kColumns>& source, float factor, bool adds) {
  constexpr int kRound = TileWriter<Element, kWarpgroups>::kRoundColumns, kBox = 128 / sizeof(Element);
  constexpr int kUsed = lesser(kRound, kColumns - kFirst);
  Accumulator<divide_up(kUsed, kBox) * kBox> round;
  UNROLL for (int i = 0; i < round.kCount; ++i) round[i] = i < kUsed / 2 ? source[kFirst / 2 + i] * factor : 0.f;
  writer.write(target, at.moved(0, kFirst), round, adds);
  if constexpr (kFirst + kUsed < kColumns) write_scaled<kFirst + kUsed>(writer, target, at, source, factor, adds);
}

// Stores the tiles of some warpgroups, one above the other, in a unit that they agree on.
template <class Element, int kWarpgroups> struct StoredTileWriter : TileWriter<Element, kWarpgroups> {
  static constexpr int kWarps = kWarpgroups * kWarpgroupWarps, kThreadBarrier = 3;

  float* const offers;  // two sets take turns, which spares a barrier
  int turn = 0;

  INLINE explicit StoredTileWriter(SharedArena& arena)
      : TileWriter<Element, kWarpgroups>(arena), offers(*arena.take_small<float[2 * kWarps]>()) {}

  // The source counts in `source_unit`. What is added to a stored tile takes that tile's unit.
  template <int kColumns>
  INLINE void store(const StoredTiles<Element>& target, Position at, const Accumulator<kColumns>& source,
                    float source_unit, bool adds = false) {
    float factor = 1.f;
    if constexpr (kHasUnits<Element>) {
      const float unit = adds ? target.unit_at(at) : agree(unit_in_warp<Element>(source) * source_unit);
      const Region<float> units = target.units_from(at);
      const int square = threadIdx.x - kWarpgroupThreads;
      if (!adds && square * kUnitSide < kColumns && units.holds(0, square)) *units.at(0, square) = unit;
      factor = fminf(source_unit * inverse_of(unit), 1.f / kLeastUnit);
    }
    write_scaled(*this, target.values, at, source, factor, adds);
  }

 private:
  INLINE float agree(float unit) {
    float* const set = offers + turn++ % 2 * kWarps;
    if (lane_index() == 0) set[threadIdx.x / 32 % kWarps] = unit;
    ptx::sync_threads(kThreadBarrier, 32 * kWarps);
    return fmaxf(largest_in_warp(set[lane_index() % kWarps]), kLeastUnit);
  }
};
