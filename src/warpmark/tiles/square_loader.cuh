// Loads a stream of 64x64 squares into the stages of rings.
#pragma once

#include "tiles/load.cuh"

struct SquareOrder {
  Vacancy stage;
  u32 target;
  bool exists, completes_stage;
};

// A last order that does not exist ends the stream.
template <class Element, class Format, bool kLands = HOPPER && ALL_ALIGNED && !kIsNative<Element, Format>>
struct SquareLoader {
  using Square = SharedTile<Format, kBoxRows, kPanel>;
  static constexpr int kBytes = 0;

  INLINE explicit SquareLoader(SharedArena&) {}

  INLINE void load(const SquareOrder& order, const TiledMatrix<Element>& source, Position at) {
    if (!order.exists) return;
    start_load(Square{order.target}, source, at, order.stage);
    if (order.completes_stage) order.stage.publish();
  }
};

#if HOPPER
// Elements that must be split land in shared memory by TMA, which spares the threads all addressing and bounds.
// One square lands while the one before it is split.
template <class Element, class Format> struct SquareLoader<Element, Format, true> {
  using Square = SharedTile<Format, kBoxRows, kPanel>;
  using Walk = SquareWalk<Element, Square>;
  using Landing = SharedTile<::Format<bfloat16>, kBoxRows, kPanel * sizeof(Element) / 2>;  // in 16-bit columns
  static constexpr int kBytes = Landing::kBytes, kThreadBarrier = 2;

  const Landing landing;
  const u32 landed;
  u32 parity = 0;
  SquareOrder pending = {};

  INLINE explicit SquareLoader(SharedArena& arena)
      : landing{arena.take_tiles(kBytes)}, landed(ptx::shared_address(arena.take_small<u64>())) {
    if (threadIdx.x == 0) ptx::init_barrier(landed, 1);
  }

  INLINE void load(const SquareOrder& order, const TiledMatrix<Element>& source, Position at) {
    Vector<Element> vectors[Walk::kPasses];
    if (pending.exists) {
      ptx::wait_barrier(landed, parity);
      parity ^= 1;
    }
    const u32 first = landing.at(0, Walk::row(0), Walk::column(0) * sizeof(Element) / 2);
    UNROLL for (int pass = 0; pass < Walk::kPasses; ++pass)
      ptx::load_shared(vectors[pass].words, first + Walk::pass_offset(pass));
    finish_reads();
    ptx::sync_threads(kThreadBarrier, kWarpgroupThreads);
    if (order.exists && uniform_warp_index() == 0 && ptx::is_elected()) {
      load_boxes<kBoxRows, kPanel>(landing.base, source, at, landed);
      ptx::arrive(landed);
    }
    if (pending.exists) {
      if (pending.target == pending.stage.tile) pending.stage.wait();
      Walk::store(Square{pending.target}, 0, vectors);
      if (pending.completes_stage) {
        ptx::fence_shared_stores();
        pending.stage.publish();
      }
    }
    pending = order;
  }
};
#endif
