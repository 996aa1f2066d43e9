// The product of 16-bit matrices. One warpgroup loads, and one or two multiply 64 rows each.
#pragma once

#include "product/kernels/order.cuh"
#include "tiles/store.cuh"

template <class Config> struct NativeProduct {
  using Params = TiledProduct<Config>;
  static constexpr int kColumns = Config::kColumns, kMultipliers = Config::kRows / kTileRows;
  static constexpr int kThreads = (1 + kMultipliers) * kWarpgroupThreads;
  static constexpr int kLoaderRegisters = ALL_ALIGNED ? 24 : 72, kMultiplierRegisters = (504 - kLoaderRegisters) / 2;
  using Writer = TileWriter<typename Params::Result, kMultipliers>;
  using Stream = ProductStream<Format<typename Config::Element>, kColumns,
                               Config::kSharedBytes - SharedArena::kSmallBytes - Writer::kBytes, Config::kRows,
                               Config::kClusterBlocks>;
  template <int kWidth> using Ending = TileEpilogue<typename Config::Steps, kWidth>;

  // So many columns of a tile wait in spare registers, and get their epilogue beside the next tile's products.
  static constexpr int kWaiting = HOPPER && ALL_ALIGNED && !Config::Steps::kAddsMatrix && Config::kV ? lesser(kColumns, 128) : 0, kPrompt = kColumns - kWaiting;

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
      multiply(p, stream, writer, (warpgroup_index() - 1) * kTileRows);
      writer.finish();
    }
  }

  static INLINE void multiply(const Params& p, Stream& stream, Writer& writer, int first_row) {
    Accumulator<greater(kWaiting, kPanel)> waiting = {};
    Ending<waiting.kColumns> later = {};
    bool is_waiting = false;
    p.for_each_item([&](const Item& item) INLINE_LAMBDA {
      const Position at = p.target(item).moved(first_row, 0);
      const Ending<greater(kPrompt, kPanel)> prompt(p.epilogue, at);
      // The warpgroups take different slabs for it, so that one always has products under way.
      const int pause = is_waiting ? lesser(first_row ? (Config::kV >> 4) : (Config::kV & 15) - 1, item.slabs - 1) : -1;
      Accumulator<kColumns> sums;
      stream.template multiply<Config::kLead>(sums, first_row, p.left(item), p.right(item), item.slabs, false, false, [&](int slab) INLINE_LAMBDA {
        if (kWaiting > 0 && slab == pause) later.write(writer, p.result, waiting);
      });
      if constexpr (kPrompt > 0) prompt.write(writer, p.result, sums.template columns<kPrompt>(0));
      if constexpr (kWaiting > 0) {
        later = {p.epilogue, at.moved(0, kPrompt)};
        waiting = sums.template columns<kWaiting>(kPrompt);
        is_waiting = true;
      }
    });
    if (kWaiting > 0) later.write(writer, p.result, waiting);
  }
};
