// Tiles in shared memory, and the rings that pass them between warpgroups.
#pragma once

#include "tiles/format.cuh"

constexpr int kPanel = 64;  // columns of 16-bit numbers in one 128-byte swizzled row

// Each part is a run of panels, and each panel has TMA's and wgmma's 128-byte swizzle.
template <class Format_, int kRows_, int kColumns_> struct SharedTile {
  using Format = Format_;
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  static constexpr int kPanelBytes = kRows * 128;
  static constexpr int kPartBytes = kColumns / kPanel * kPanelBytes;
  static constexpr int kBytes = Format::kParts * kPartBytes;

  u32 base;

  INLINE u32 unswizzled(int part, u32 row, u32 column) const {
    return base + part * kPartBytes + column / kPanel * kPanelBytes + row * 128 + column % kPanel * 2;
  }
  INLINE u32 at(int part, u32 row, u32 column) const {
    return unswizzled(part, row, column / kPanel * kPanel) + (column % kPanel * 2 ^ row % 8 * 16);
  }
};

// Hands out the block's shared memory. Every address folds to a constant.
struct SharedArena {
  static constexpr int kSmallBytes = 3072;  // barriers and tables; tiles follow, aligned for the swizzle
  u32 small_used = 0, tiles_used = kSmallBytes;

  template <class T> INLINE T* take_small() {
    small_used += (sizeof(T) + 15) / 16 * 16;
    return reinterpret_cast<T*>(shared_memory + kSmallBytes - small_used);
  }
  INLINE u32 take_tiles(u32 bytes) {
    tiles_used += bytes;
    return ptx::shared_address(shared_memory) + tiles_used - bytes;
  }
};

// The barriers of a ring that one warpgroup fills and others read. Each side counts its own turns from zero.
template <int kStages> struct RingBarriers {
  u32 barriers;

  // The block must synchronise before the first turn.
  INLINE RingBarriers(SharedArena& arena, int reading_warpgroups)
      : barriers(ptx::shared_address(arena.take_small<u64[2 * kStages]>())) {
    if (threadIdx.x < kStages) {
      ptx::init_barrier(filled(threadIdx.x), kWarpgroupWarps);
      ptx::init_barrier(emptied(threadIdx.x), kWarpgroupWarps * reading_warpgroups);
      ptx::fence_shared_stores();
    }
  }

  INLINE u32 filled(u32 turn) const { return barriers + turn % kStages * 16; }
  INLINE u32 emptied(u32 turn) const { return filled(turn) + 8; }

  INLINE void wait_until_empty(u32 turn) const { ptx::wait_barrier(emptied(turn), turn / kStages % 2 ^ 1); }
  INLINE void publish(u32 turn) const { arrive_as_warp(filled(turn)); }
  INLINE void wait_until_full(u32 turn) const { ptx::wait_barrier(filled(turn), turn / kStages % 2); }
  INLINE void release(u32 turn) const { arrive_as_warp(emptied(turn)); }

  static INLINE void arrive_as_warp(u32 barrier) {
    __syncwarp();
    if (lane_index() == 0) ptx::arrive(barrier);
  }
};

template <class Tile_, int kStages> struct Ring : RingBarriers<kStages> {
  using Tile = Tile_;
  u32 tiles;

  INLINE Ring(SharedArena& arena, int reading_warpgroups)
      : RingBarriers<kStages>(arena, reading_warpgroups), tiles(arena.take_tiles(kStages * Tile::kBytes)) {}

  INLINE Tile operator[](u32 turn) const { return {tiles + turn % kStages * Tile::kBytes}; }
};

// A tile seen as a list of vectors from `first` on: its rows, or if transposed its columns.
template <class Tile, bool kTransposed_> struct Operand {
  using Format = typename Tile::Format;
  static constexpr bool kInRegisters = false, kTransposed = kTransposed_;
  static constexpr int kDepth = kTransposed ? Tile::kRows : Tile::kColumns;

  Tile tile;
  int first;

  INLINE Operand from(int vector) const { return {tile, first + vector}; }

  // What this lane gives ldmatrix or stmatrix for 16 vectors from `vector` on, 16 deep from `depth` on.
  INLINE u32 matrix_address(int part, int vector, int depth) const {
    const u32 lane = lane_index(), across = first + vector + (lane & 8), along = depth + lane / 16 * 8;
    return kTransposed ? tile.at(part, along + lane % 8, across) : tile.at(part, across + lane % 8, along);
  }
};

template <class Tile> INLINE Operand<Tile, false> rows_of(Tile tile, int first = 0) { return {tile, first}; }
template <class Tile> INLINE Operand<Tile, true> columns_of(Tile tile, int first = 0) { return {tile, first}; }
