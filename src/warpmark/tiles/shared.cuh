// Tiles in shared memory, and the rings that pass them between warpgroups.
#pragma once

#include "tiles/format.cuh"

constexpr int kPanel = 64;  // columns of 16-bit numbers in one 128-byte swizzled row
INLINE constexpr int whole_panels(int columns) { return divide_up(columns, kPanel) * kPanel; }

// A run of panels, each with its parts one after another, in TMA's and wgmma's 128-byte swizzle.
template <class Format_, int kRows_, int kColumns_> struct SharedTile {
  using Format = Format_;
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  static constexpr int kPartBytes = kRows * 128;
  static constexpr int kPanelBytes = Format::kParts * kPartBytes;
  static constexpr int kBytes = kColumns / kPanel * kPanelBytes;

  u32 base;

  INLINE u32 unswizzled(int part, u32 row, u32 column) const {
    return base + part * kPartBytes + column / kPanel * kPanelBytes + row * 128 + column % kPanel * 2;
  }
  INLINE u32 at(int part, u32 row, u32 column) const {
    return unswizzled(part, row, column / kPanel * kPanel) + (column % kPanel * 2 ^ row % 8 * 16);
  }

  // A view that spares products the padding. Any multiple of 16 columns will do.
  template <int kCount> INLINE SharedTile<Format, kRows, kCount> first_columns() const { return {base}; }
};

// Hands out the block's shared memory. Every address folds to a constant.
struct SharedArena {
  static constexpr int kSmallBytes = 3072;  // barriers and tables; tiles follow, aligned for the swizzle
  u32 small_used = 0, tiles_used = kSmallBytes;

  template <class T> INLINE T* take_small() {
    small_used += (sizeof(T) + 15) / 16 * 16;
    return reinterpret_cast<T*>(shared_memory + kSmallBytes - small_used);
  }
  template <class T> INLINE T* take_among_tiles() {
    const u32 offset = tiles_used;
    take_tiles((sizeof(T) + 1023) / 1024 * 1024);
    return reinterpret_cast<T*>(shared_memory + offset);
  }
  INLINE u32 take_tiles(u32 bytes) {
    tiles_used += bytes;
    return ptx::shared_address(shared_memory) + tiles_used - bytes;
  }
};

INLINE void arrive_as_warp(u32 barrier) {
  __syncwarp();
  if (ptx::is_elected()) ptx::arrive(barrier);
}

// An arrival at a barrier can overtake the thread's loads from shared memory, and TMA could then overwrite what they
// read. So this comes between the two, unless a finished product has used the loaded values.
INLINE void finish_reads() { ptx::fence_shared_stores(); }

// A ring's stage, as the side that fills it sees it for one turn.
struct Vacancy {
  u32 tile, filled, emptied, parity;

  INLINE void wait() const { ptx::wait_barrier(emptied, parity); }
  INLINE void publish() const { arrive_as_warp(filled); }
};

// Tiles that some warps fill and others read. Each side counts its own turns from zero. Where a cluster's kBlocks
// blocks fill each other's stages, a stage is vacant once all have released it.
template <class Tile, int kStages, int kBlocks = 1> struct Ring {
  u32 barriers, tiles;

  // The block must synchronise before the first turn.
  INLINE Ring(SharedArena& arena, int filling_warps, int reading_warpgroups)
      : barriers(ptx::shared_address(arena.take_small<u64[2 * kStages]>())),
        tiles(arena.take_tiles(kStages * Tile::kBytes)) {
    if (threadIdx.x < 2 * kStages) {
      ptx::init_barrier(barriers + threadIdx.x * 8,
                        threadIdx.x % 2 ? kWarpgroupWarps * reading_warpgroups * kBlocks : filling_warps);
    }
  }

  INLINE Tile operator[](u32 turn) const { return {tiles + turn % kStages * Tile::kBytes}; }
  INLINE Vacancy vacancy(u32 turn) const {
    return {(*this)[turn].base, filled(turn), filled(turn) + 8, turn / kStages % 2 ^ 1};
  }
  INLINE void wait_until_full(u32 turn) const { ptx::wait_barrier(filled(turn), turn / kStages % 2); }
  INLINE bool is_full(u32 turn) const { return ptx::has_passed(filled(turn), turn / kStages % 2); }
  INLINE void release(u32 turn) const {
#if HOPPER
    if constexpr (kBlocks > 1) {
      __syncwarp();
      if (lane_index() < kBlocks) ptx::arrive_in_block(filled(turn) + 8, lane_index());
      return;
    }
#endif
    arrive_as_warp(filled(turn) + 8);
  }

  // The filling side ends with this, since the block's barriers must outlive the cluster's releases.
  INLINE void close(u32 next_turn) const {
    KEEP_ROLLED for (int stage = 0; stage < kStages && kBlocks > 1; ++stage) vacancy(next_turn + stage).wait();
  }

 private:
  INLINE u32 filled(u32 turn) const { return barriers + turn % kStages * 16; }
};

// For a ring whose stages live elsewhere.
struct NoTile {
  static constexpr int kBytes = 0;
  u32 base;
};

// Tiles that are filled and released with those of another ring, which spares both sides a barrier.
template <class Tile, int kStages> struct FollowingRing {
  u32 tiles;

  INLINE FollowingRing(SharedArena& arena, int, int) : tiles(arena.take_tiles(kStages * Tile::kBytes)) {}

  INLINE Tile operator[](u32 turn) const { return {tiles + turn % kStages * Tile::kBytes}; }
  INLINE void wait_until_full(u32) const {}
  INLINE void release(u32) const {}
};

template <int kBlocks = 1> INLINE void publish_rings() {
  if (threadIdx.x < 32) ptx::fence_shared_stores();
  __syncthreads();
#if HOPPER
  if constexpr (kBlocks > 1) ptx::sync_cluster();
#endif
}

// Ends a kernel's set-up: its rings may be used from here on, and so may global memory.
template <int kBlocks = 1> INLINE void begin_work() {
  publish_rings<kBlocks>();
  ptx::follow_previous_kernel();
}

// The same for a group of kernels that need nothing from each other, only from what came before the first. The blocks
// of one take the multiprocessors that those of the one before leave. A thread of each block calls `leave_group` last.
INLINE void begin_work_in_group(bool is_first) {
  publish_rings();
  if (is_first) ptx::await_previous_kernel();
  else ptx::fence_global_memory();  // drops what L1 has from before the group
  ptx::admit_next_kernel();
}

// The kernel after the group waits for the last one only, so none may end before its predecessor.
INLINE void leave_group() {
  if (blockIdx.x == 0) ptx::await_previous_kernel();
}

// A tile seen as a list of vectors from `first` on: its rows, or if transposed its columns.
template <class Tile, bool kTransposed_> struct Operand {
  using Format = typename Tile::Format;
  static constexpr bool kInRegisters = false, kTransposed = kTransposed_;
  static constexpr int kDepth = kTransposed ? Tile::kRows : Tile::kColumns;

  Tile tile;
  int first;

  INLINE Operand from(int vector) const { return {tile, first + vector}; }

  // What this lane gives ldmatrix or stmatrix for 16 vectors from `vector` on, 16 deep from `depth` on.
  // A second operand takes the two deep halves of 8 vectors in neighbouring registers.
  template <bool kIsSecond = false> INLINE u32 matrix_address(int part, int vector, int depth) const {
    const u32 lane = lane_index(), quick = lane & 8, slow = lane / 16 * 8;
    const u32 across = first + vector + (kIsSecond ? slow : quick), along = depth + (kIsSecond ? quick : slow);
    return kTransposed ? tile.at(part, along + lane % 8, across) : tile.at(part, across + lane % 8, along);
  }
};

template <class Tile> INLINE Operand<Tile, false> rows_of(Tile tile, int first = 0) { return {tile, first}; }
template <class Tile> INLINE Operand<Tile, true> columns_of(Tile tile, int first = 0) { return {tile, first}; }
