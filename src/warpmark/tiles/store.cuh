// Writes accumulators to global memory. Each warp works alone, so no warpgroup waits for another.
#pragma once

#include "tiles/registers.cuh"

// Results pass through shared memory, where they gather into whole rows. A tensor map for stores has boxes of
// one warp's 16 rows and 128 bytes.
template <class Element, int kWarpgroups> struct TileWriter {
  static constexpr int kSlotColumns = 128 / sizeof(Element);
  using Slot = SharedTile<Format<Element>, 16, kPanel>;  // addressed in 16-bit columns, whatever the element
  static constexpr int kSlots = HOPPER ? 2 : 1, kRoundColumns = kSlots * kSlotColumns;
  static constexpr int kBytes = kWarpgroups * kWarpgroupWarps * kSlots * Slot::kBytes;

  u32 warp, slots;

  INLINE explicit TileWriter(SharedArena& arena)
      : warp(uniform_warp_index() % (kWarpgroups * kWarpgroupWarps)),
        slots(arena.take_tiles(kBytes) + warp * kSlots * Slot::kBytes) {}

  // With `adds`, no other thread of the launch may write the same elements, so the sum has one order.
  // The target is a TiledMatrix, or a Matrix that is known to have no vectors.
  template <class Target, int kColumns>
  INLINE void write(const Target& target, Position at, const Accumulator<kColumns>& source, bool adds = false) {
    constexpr int kWidth = lesser(kColumns, kRoundColumns);
    UNROLL for (int first = 0; first < kColumns; first += kWidth) {
      finish();
      UNROLL for (int column = 0; column < kWidth; column += kSlotColumns)
        stage(slot(column), source, first + column);
      ptx::fence_shared_stores();
      __syncwarp();
      drain<kWidth>(target, at.moved(warp % kWarpgroupWarps * 16, first), adds);
    }
  }

  // Waits until the slots have been read. Shared memory must outlive the stores that read it.
  INLINE void finish() const {
#if HOPPER
    ptx::wait_box_stores();
#endif
    __syncwarp();
  }

 private:
  INLINE Slot slot(u32 column) const { return {slots + column / kSlotColumns * Slot::kBytes}; }

  template <int kColumns> static INLINE void stage(Slot slot, const Accumulator<kColumns>& source, int first_column) {
    if constexpr (kSame<Element, float>) {
      UNROLL for (int i = 0; i < kSlotColumns / 2; i += 2) {
        const u32 pair[] = {__float_as_uint(source[first_column / 2 + i]),
                            __float_as_uint(source[first_column / 2 + i + 1])};
        ptx::store_shared<2>(slot.at(0, lane_index() / 4 + row_offset(i), 2 * (thread_column() + column_offset(i))),
                             pair);
      }
    } else {
      Fragments<Format<Element>, kPanel>(source.columns(first_column)).store_warp_rows(slot, 0, 0);
    }
  }

  template <int kColumns> INLINE void drain(const TiledMatrix<Element>& target, Position at, bool adds) const {
#if HOPPER
    if (target.access() == Access::kBoxes) {
      if (!ptx::is_elected()) return;
      UNROLL for (int column = 0; column < kColumns; column += kSlotColumns) {
        ptx::store_box(slot(column).base, target.map, at.column + column, at.row, at.head, at.batch, adds);
      }
      return ptx::commit_box_stores();
    }
#endif
    constexpr int kWidth = Vector<Element>::kWidth, kRowVectors = kColumns / kWidth;
    KEEP_ROLLED for (u32 index = lane_index(); index < Slot::kRows * kRowVectors; index += 32) {
      const int row = index / kRowVectors, column = index % kRowVectors * kWidth;
      const Region<Element> region = target.from(at.moved(row, column));
      Vector<Element> vector;
      ptx::load_shared(vector.words, slot(column).at(0, row, index % 8 * 8));
      if (adds) {
        float sums[Vector<Element>::kWidth] = {};
        vector.add_to(sums);
        region.read_vector().add_to(sums);
        vector = Vector<Element>::rounded(sums);
      }
      region.write_vector(vector);
    }
  }

  // Neighbouring lanes write neighbouring elements.
  template <int kColumns> INLINE void drain(const Matrix<Element>& target, Position at, bool adds) const {
    const Region<Element> region = target.from(at.moved(0, lane_index()));
    const unsigned char* const memory = shared_memory - ptx::shared_address(shared_memory);
    Element* line = region.corner;
    UNROLL_BY(2) for (int row = 0; row < Slot::kRows; ++row, line += region.row_stride) {
      Element values[kColumns / 32];
      UNROLL for (int column = 0; column < kColumns; column += 32) {
        const u32 address = slot(column).at(0, row, (column % kSlotColumns + lane_index()) * sizeof(Element) / 2);
        values[column / 32] = *reinterpret_cast<const Element*>(memory + address);
      }
      UNROLL for (int column = 0; column < kColumns; column += 32) {
        if (!region.holds(row, column)) continue;
        Element* const element = line + column * region.column_stride;
        if (adds) write_rounded(element, widen(*element) + widen(values[column / 32]));
        else *element = values[column / 32];
      }
      __syncwarp();  // or ptxas takes the warp for divergent from here on
    }
  }
};

#if !HOPPER
// Split operands leave these GPUs no shared memory to spare, and four lanes' pairs already fill a sector.
template <int kWarpgroups> struct TileWriter<float, kWarpgroups> {
  static constexpr int kBytes = 0, kRoundColumns = kPanel;

  INLINE explicit TileWriter(SharedArena&) {}

  template <int kColumns>
  INLINE void write(const Matrix<float>& target, Position at, const Accumulator<kColumns>& source, bool adds = false) {
    source.visit(target, at,
                 [&](int i, float* element) INLINE_LAMBDA { *element = adds ? *element + source[i] : source[i]; });
  }
  template <int kColumns>
  INLINE void write(const TiledMatrix<float>& target, Position at, const Accumulator<kColumns>& source,
                    bool adds = false) {
    write(target.matrix, at, source, adds);
  }
  INLINE void finish() const {}
};
#endif
