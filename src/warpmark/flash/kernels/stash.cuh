// Sums that wait in global memory, where registers cannot hold them or several blocks contribute to them.
#pragma once

#include "tiles/registers.cuh"

// They lie in the order of a warp's registers, so a thread reads only what it or its twin in another block wrote.
// A place counts columns of sums.
struct Stash {
  Vector<float>* vectors;

  // `stashes` has a row for each warp that computes, and a matrix for each slot along its batch dimension.
  INLINE Stash(const Matrix<float>& stashes, int slot)
      : vectors(reinterpret_cast<Vector<float>*>(stashes.from({slot, 0, warp(), 0}).corner) + lane_index()) {}

  static INLINE int warp() { return threadIdx.x / 32 - kWarpgroupWarps; }

  template <int kColumns> INLINE void put(int place, const Accumulator<kColumns>& sums) const {
    UNROLL for (int i = 0; i < sums.kCount; i += 4)
      ptx::store_global(at(place, i), Vector<float>::rounded(sums.values + i).words);
  }

  template <int kColumns> INLINE void get(int place, Accumulator<kColumns>& sums) const {
    UNROLL for (int i = 0; i < sums.kCount; i += 4) {
      const Vector<float> vector = *at(place, i);
      UNROLL for (int j = 0; j < 4; ++j) sums[i + j] = vector[j];
    }
  }

  template <int kColumns> INLINE void add_to(int place, Accumulator<kColumns>& sums) const {
    UNROLL for (int i = 0; i < sums.kCount; i += 4) Vector<float>(*at(place, i)).add_to(sums.values + i);
  }

 private:
  INLINE Vector<float>* at(int place, int i) const { return vectors + place * 4 + i * 8; }
};
