// Fits float32 vectors into float16's range, and judges whether a product of such vectors lost anything by it.
//
// Each slab of 64 values is scaled by a power of two that puts its largest just under 2^15. Two float16 parts then hold
// a value to 2^-22 of itself or to 2^-39 of that largest one, whichever is coarser.
#pragma once

#include "tiles/registers.cuh"

// The largest and the smallest magnitude, other than zero, among some values, to bfloat16's precision.
struct Range {
  float largest, smallest;

  // Looks at the pairs that begin at every kStep-th value. Working on both upper halves at once saves instructions.
  template <int kPairs, int kStep> static INLINE Range of(const float* values) {
    constexpr int kChains = kPairs / 8;  // independent of each other
    u32 largest[kChains], smallest[kChains];
    UNROLL for (int i = 0; i < kPairs; ++i) {
      const u32 pair = __byte_perm(__float_as_uint(values[i * kStep]), __float_as_uint(values[i * kStep + 1]), 0x7632);
      const u32 lowered = pair - 0x10001u;  // makes NaN of zero, which the comparison skips
      largest[i % kChains] = i < kChains ? pair : ptx::greater_sizes(largest[i % kChains], pair);
      smallest[i % kChains] = i < kChains ? lowered : ptx::lesser_sizes(smallest[i % kChains], lowered);
    }
    UNROLL for (int chain = 1; chain < kChains; ++chain) {
      largest[0] = ptx::greater_sizes(largest[0], largest[chain]);
      smallest[0] = ptx::lesser_sizes(smallest[0], smallest[chain]);
    }
    const float2 large = unpack<bfloat16>(largest[0]), small = unpack<bfloat16>(smallest[0]);
    return {fmaxf(fabsf(large.x), fabsf(large.y)), fminf(fabsf(small.x), fabsf(small.y))};
  }

  // The largest one's exponent, kept where both factors below are normal numbers.
  INLINE u32 exponent_bits() const { return greater(__float_as_uint(largest) & 0x7f800000u, 15u << 23); }
  INLINE float scale() const { return __uint_as_float((268u << 23) - exponent_bits()); }
  INLINE float inverse_scale() const { return __uint_as_float(exponent_bits() - (14u << 23)); }

  // Whether some value lies so far below the largest that it keeps fewer than about 16 bits.
  INLINE bool is_coarse() const { return smallest < largest * 0x1p-23f; }
};

// What packed values keep of their range: the inverse scale, negative if they are coarse, and 0 if all are zero.
struct Scale {
  float value;

  static INLINE Scale of(const Range& range) {
    return {range.largest == 0.f ? 0.f : range.is_coarse() ? -range.inverse_scale() : range.inverse_scale()};
  }
  INLINE float inverse() const { return fabsf(value); }
};

// What is known of a whole vector, as one number: its largest magnitude, negative if any slab was coarse.
struct Peak {
  float value = 0.f;

  INLINE float size() const { return fabsf(value); }
  INLINE float coarse_size() const { return fmaxf(-value, 0.f); }
  INLINE void include(const Range& slab) { include(slab.largest, slab.is_coarse()); }
  INLINE void include(Scale run) { include(run.inverse() * 23170.f, run.value < 0.f); }  // 2^14.5
  INLINE void include(float slab_size, bool is_coarse) {
    const float largest = fmaxf(size(), slab_size);
    value = (value < 0.f) | is_coarse ? -largest : largest;
  }
};

// Of a thread's two rows, and of every 32nd column from its lane on.
template <int kColumns> struct Peaks {
  Peak rows[2], columns[kColumns / 32];
};

INLINE float greatest_in_warp(float value) {
  UNROLL for (int distance = 16; distance > 0; distance /= 2)
    value = ptx::greater_or_nan(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

// Whether a warp's sums are as good as unscaled ones. The scaling's error in a sum is at most about
// 2^-37 sqrt(slabs) times the peaks of its row and column. That must vanish beside the largest sum, and where a row or
// column was coarse it must also be small beside each sum. With one part, the largest sum needs 11 bits less.
template <int kParts, int kColumns>
INLINE bool is_trustworthy(const Accumulator<kColumns>& sums, Peaks<kColumns> peaks, int slabs) {
  auto& [rows, columns] = peaks;
  float largest_sum = 0.f, largest_column = 0.f;
  bool has_coarse = rows[0].value < 0.f || rows[1].value < 0.f;
  UNROLL for (float sum : sums.values) largest_sum = ptx::greater_or_nan(largest_sum, fabsf(sum));
  UNROLL for (const Peak& peak : columns) {
    largest_column = fmaxf(largest_column, peak.size());
    has_coarse |= peak.value < 0.f;
  }
  largest_sum = greatest_in_warp(largest_sum);
  largest_column = greatest_in_warp(largest_column);
  const float growth = sqrtf(slabs), largest_row = greatest_in_warp(fmaxf(rows[0].size(), rows[1].size()));
  const float least_allowed = largest_row * (growth * (kParts == 1 ? 0x1p-26f : 0x1p-15f)) * largest_column;
  const bool is_finite = largest_sum <= kLargestFloat;
  if (__any_sync(~0u, !is_finite || (largest_sum > 0.f && largest_sum < least_allowed))) return false;
  if (!__any_sync(~0u, has_coarse)) return true;

  UNROLL for (Peak& row : rows) {  // each of a row's four lanes may have seen just a quarter of it
    UNROLL for (int bit = 1; bit < 4; bit *= 2) row.value = fminf(row.value, __shfl_xor_sync(~0u, row.value, bit));
  }
  bool is_lost = false;
  UNROLL for (int i = 0; i < sums.kCount; ++i) {
    const Peak row{rows[row_half(i)].value * (growth * 0x1p-25f)};
    const Peak column{__shfl_sync(~0u, columns[column_offset(i) / 32].value, thread_column() + column_offset(i) % 32)};
    is_lost |= fabsf(sums[i]) < fmaxf(row.coarse_size() * column.size(), row.size() * column.coarse_size());
  }
  return !__any_sync(~0u, is_lost);
}
