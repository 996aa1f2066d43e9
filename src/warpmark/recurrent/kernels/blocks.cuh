// What the kernels for wide states share. They cut time into blocks of several tiles and work on all blocks at
// once, as matrix products. A score matrix has a row for each token and a column for each token of its block.
//
// L may be cut into slices. Each has scores and outputs of its own, which lie along the head dimension.
#pragma once

#include "recurrent/kernels/decay.cuh"
#include "recurrent/kernels/float_stream.cuh"
#include "recurrent/kernels/units.cuh"

struct BlockGrid {
  Matrix<float> decay, decay_shares;
  Divisor heads, slices, tiles_per_head, tiles_per_block;
  int length, block_length, blocks, tiles;
  int slice_depth;  // zero if the products are not over L, and so are the same in every slice
};

// A tile's place among all of a launch's tiles.
struct TilePlace {
  int among_heads_tiles, head, slice, sliced_head, batch, within_block, block, block_start, block_length, snapshot;

  INLINE TilePlace(const BlockGrid& grid, u32 tile) {
    FlatIndex flat{tile};
    const u32 within_head = flat.take(grid.tiles_per_head);
    head = flat.take(grid.heads);
    among_heads_tiles = flat.rest * grid.tiles_per_head + within_head;
    slice = flat.take(grid.slices);
    sliced_head = slice * grid.heads + head;
    batch = flat.rest;
    flat = {within_head};
    within_block = flat.take(grid.tiles_per_block);
    block = flat.rest;
    block_start = block * grid.block_length;
    block_length = lesser(grid.block_length, grid.length - block_start);
    snapshot = head * grid.blocks + block;
  }

  INLINE int first_depth(const BlockGrid& grid) const { return slice * grid.slice_depth; }
  INLINE int slabs(const BlockGrid& grid, int depth) const {
    return divide_up(grid.slice_depth ? lesser(grid.slice_depth, depth - first_depth(grid)) : depth, kPanel);
  }

  template <int kWarpgroups> INLINE void write_share(const BlockGrid& grid, int first_row, float share) const {
    const int warpgroup = kWarpgroups * among_heads_tiles + first_row / kTileRows;
    write_decay_share(grid.decay_shares, warpgroup * kWarpgroupWarps, head, share);
  }
};

// A ProductStream that takes FloatStream's calls.
template <class Element, int kColumns, int kBytesAvailable>
struct NativeStream : ProductStream<Format<Element>, kColumns, kBytesAvailable> {
  using Base = ProductStream<Format<Element>, kColumns, kBytesAvailable>;
  INLINE explicit NativeStream(SharedArena& arena) : Base(arena) {}

  template <Side, class... Arguments> INLINE void load(const Arguments&... arguments) { Base::load(arguments...); }
  template <Side> INLINE void load_partner(const TiledMatrix<Element>& source, Position at) {
    Base::load_partner(source, at);
  }
};

// Only float32 has tiles of one band of 64 rows, for sequences that fill no more.
template <class Config, int kColumns, int kWriterBytes,
          int kBytes = Config::kSharedBytes - SharedArena::kSmallBytes - kWriterBytes>
using BlockStream =
    typename Choose<kSame<typename Config::Element, float>, FloatStream<Config::kBands * kTileRows, kColumns, kBytes>,
                    NativeStream<typename Config::Element, kColumns, kBytes>>::Type;

// Runs Kernel::load and Kernel::compute over the launch's tiles. Blocks stay resident and take tiles in turn.
template <class Kernel> struct TileLoop {
  using Team = typename Kernel::Team;

  const typename Kernel::Params& p;
  SharedArena arena;
  typename Kernel::Stream stream;
  Kernel kernel;

  INLINE explicit TileLoop(const typename Kernel::Params& p) : p(p), stream(arena), kernel(arena) {}

  INLINE void run() {
    begin_work();
    Team::run(*this, [&](int index) INLINE_LAMBDA {
      Team::take_registers();
      KEEP_ROLLED for (u32 tile = blockIdx.x; tile < p.grid.tiles; tile += gridDim.x)
        kernel.compute(p, stream, {p, tile}, index * kTileRows);
      kernel.writer.finish();
    });
  }

  template <Side kSide> INLINE void load() {
    KEEP_ROLLED for (u32 tile = blockIdx.x; tile < p.grid.tiles; tile += gridDim.x)
      Kernel::template load<kSide>(p, stream, {p, tile});
  }
};
