// The product of 16-bit matrices. One warpgroup loads, and one or two multiply 64 rows each.
#pragma once

#include "product/kernels/order.cuh"
#include "tiles/store.cuh"

template <class Config> struct NativeProduct {
  using Params = TiledProduct<Config>;
  static constexpr int kColumns = Config::kColumns, kMultipliers = Config::kRows / kTileRows;
  static constexpr int kThreads = (1 + kMultipliers) * kWarpgroupThreads;
  static constexpr int kLoaderRegisters = 24, kMultiplierRegisters = 240;
  using Writer = TileWriter<typename Params::Result, kMultipliers>;
  using Stream = ProductStream<Format<typename Config::Element>, kColumns,
                               Config::kSharedBytes - SharedArena::kSmallBytes - Writer::kBytes, Config::kRows,
                               Config::kClusterBlocks>;

  static INLINE void run(const Params& p) {
    SharedArena arena;
    Stream stream(arena);
    Writer writer(arena);
    begin_work<Config::kClusterBlocks>();
    if (warpgroup_index() == 0) {
      ptx::set_register_count<kLoaderRegisters, kThreads>();
      if (is_idle_loader<typename Stream::Format>()) return;
      p.for_each_item([&](const Item& item) INLINE_LAMBDA { stream.load(p.left(item), p.right(item), item.slabs); });
      stream.ring.close(stream.turn);
    } else {
      ptx::set_register_count<kMultiplierRegisters, kThreads>();
      const int first_row = (warpgroup_index() - 1) * kTileRows;
      p.for_each_item([&](const Item& item) INLINE_LAMBDA {
        const auto epilogue = p.begin_epilogue(item, first_row);
        Accumulator<kColumns> sums;
        stream.template multiply<kMultipliers == 2>(sums, first_row, p.left(item), p.right(item), item.slabs, false);
        epilogue.write(writer, p.result, sums);
      });
      writer.finish();
    }
  }
};
