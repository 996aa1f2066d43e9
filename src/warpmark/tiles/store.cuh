// Writes accumulators to global memory. Each warp works alone, so no warpgroup waits for another.
#pragma once

#include "tiles/registers.cuh"

// 16-bit results pass through shared memory, where they gather into whole rows. A tensor map for stores has
// boxes of one warp's 16 rows and one panel.
template <class Element, int kWarpgroups> struct TileWriter {
  using Slot = SharedTile<Format<Element>, 16, kPanel>;
  static constexpr int kSlots = HOPPER ? 2 : 1;
  static constexpr int kBytes = kWarpgroups * kWarpgroupWarps * kSlots * Slot::kBytes;

  u32 slots, turn = 0;

  INLINE explicit TileWriter(SharedArena& arena)
      : slots(arena.take_tiles(kBytes) + threadIdx.x / 32 % (kWarpgroups * kWarpgroupWarps) * kSlots * Slot::kBytes) {}

  // With `adds`, no other thread of the launch may write the same elements, so the sum has one order.
  template <int kColumns>
  INLINE void write(const TiledMatrix<Element>& target, Position at, const Accumulator<kColumns>& source, bool adds = false) {
    // Waiting for all but the latest store frees the older slot only while every write commits one.
    if (target.matrix.access != Access::kBoxes) finish();
    UNROLL for (int panel = 0; panel < kColumns / kPanel; ++panel) {
      const Slot slot{slots + turn++ % kSlots * Slot::kBytes};
      wait_for_stores<kSlots - 1>();
      Fragments<Format<Element>, kPanel>(source.panel(panel)).store_warp_rows(slot, 0, 0);
      ptx::fence_shared_stores();
      __syncwarp();
      drain(slot, target, at.moved(warp_in_group() * 16, panel * kPanel), adds);
    }
  }

  // Shared memory must outlive the stores that read it.
  INLINE void finish() const { wait_for_stores<0>(); }

 private:
  template <int kPending> static INLINE void wait_for_stores() {
#if HOPPER
    if (lane_index() == 0) ptx::wait_box_stores<kPending>();
#endif
    __syncwarp();
  }

  static INLINE void drain(Slot slot, const TiledMatrix<Element>& target, Position at, bool adds) {
#if HOPPER
    if (target.matrix.access == Access::kBoxes) {
      if (lane_index() == 0) ptx::store_box(slot.base, target.map, at.column, at.row, at.head, at.batch, adds);
      return;
    }
#endif
    drain_by_vectors(slot, target.matrix, at, adds);
  }

  static INLINE void drain_by_vectors(Slot slot, const Matrix<Element>& target, Position at, bool adds) {
    const int column = lane_index() % 8 * 8;
    KEEP_ROLLED for (int row = lane_index() / 8; row < Slot::kRows; row += 4) {
      const Region<Element> region = target.from(at.moved(row, column));
      Vector<Element> vector;
      ptx::load_shared(vector.words, slot.at(0, row, column));
      if (adds) {
        float sums[Vector<Element>::kWidth] = {};
        vector.add_to(sums);
        region.read_vector().add_to(sums);
        vector = Vector<Element>::rounded(sums);
      }
      region.write_vector(vector);
    }
  }
};

// Four lanes' float32 pairs already fill a 32-byte sector.
template <int kWarpgroups> struct TileWriter<float, kWarpgroups> {
  static constexpr int kBytes = 0;

  INLINE explicit TileWriter(SharedArena&) {}

  template <int kColumns>
  INLINE void write(const TiledMatrix<float>& target, Position at, const Accumulator<kColumns>& source, bool adds = false) {
    source.write(target.matrix, at, adds);
  }
  INLINE void finish() const {}
};
