// What the kernels for wide states share. They cut time into blocks of several tiles and work on all blocks at
// once, as matrix products. A score matrix has a row for each token and a column for each token of its block.
#pragma once

#include "recurrent/kernels/decay.cuh"
#include "tiles/product_stream.cuh"
#include "tiles/store.cuh"

struct BlockGrid {
  Matrix<float> decay, decay_shares;
  Divisor heads, tiles_per_head, tiles_per_block;
  int length, block_length, blocks, tiles;
};

// A tile's place among all of a launch's tiles.
struct TilePlace {
  int within_head, head, batch, within_block, block, block_start, block_length, snapshot;

  INLINE TilePlace(const BlockGrid& grid, u32 tile) {
    FlatIndex flat{tile};
    within_head = flat.take(grid.tiles_per_head);
    head = flat.take(grid.heads);
    batch = flat.rest;
    flat = {u32(within_head)};
    within_block = flat.take(grid.tiles_per_block);
    block = flat.rest;
    block_start = block * grid.block_length;
    block_length = lesser(grid.block_length, grid.length - block_start);
    snapshot = head * grid.blocks + block;
  }

  INLINE void write_share(const BlockGrid& grid, int first_row, float share) const {
    const int warpgroup = 2 * (batch * grid.tiles_per_head + within_head) + first_row / kTileRows;
    write_decay_share(grid.decay_shares, warpgroup * kWarpgroupWarps, head, share);
  }
};

// Runs Kernel::load and Kernel::compute over the launch's tiles. Blocks stay resident and take tiles in turn.
template <class Kernel> INLINE void run_tiles(const typename Kernel::Params& p) {
  SharedArena arena;
  typename Kernel::Stream stream(arena);
  Kernel kernel(arena);
  begin_work();
  const int warpgroup = warpgroup_index();
  if (warpgroup == 0) {
    ptx::set_register_count<Kernel::Stream::kLoaderRegisters>();
    if (is_idle_loader<typename Kernel::Stream::Format>()) return;
    KEEP_ROLLED for (u32 tile = blockIdx.x; tile < p.grid.tiles; tile += gridDim.x) Kernel::load(p, stream, {p, tile});
  } else {
    ptx::set_register_count<Kernel::Stream::kMultiplierRegisters>();
    KEEP_ROLLED for (u32 tile = blockIdx.x; tile < p.grid.tiles; tile += gridDim.x) {
      kernel.compute(p, stream, {p, tile}, (warpgroup - 1) * kTileRows);
    }
    kernel.writer.finish();
  }
}
