// The warpgroups of a block: one loads, some compute, and on Hopper one more splits float32 elements.
#pragma once

#include "tiles/load.cuh"

// As many warps land a float32 tile as load a 16-bit one.
constexpr int kLandingWarps = kLoaderWarps<Format<bfloat16>>;

enum class Side { kLoading, kSplitting };

template <class Element, int kComputing, int kResidentBlocks> struct Crew {
  static constexpr bool kHasSplitter = HOPPER && kSame<Element, float>;
  static constexpr int kWarpgroups = 1 + kComputing + kHasSplitter, kThreads = kWarpgroups * kWarpgroupThreads;
  static constexpr int kLoaderRegisters = kHasSplitter ? 40 : kComputing * kResidentBlocks > 2 ? 24 : 56;
  static constexpr int kSplitterRegisters = 48;
  static constexpr int kRegistersLeft = 65536 / (kThreads * kResidentBlocks) / 8 * 8 * kWarpgroups - kLoaderRegisters -
                                        kHasSplitter * kSplitterRegisters;

  template <int kRegisters = kRegistersLeft / kComputing / 8 * 8> static INLINE void take_registers() {
    ptx::set_register_count<kRegisters, kThreads * kResidentBlocks>();
  }

  // Runs `work.load<Side>()` in the warpgroups that load and split. The others run `compute(index)`, which begins by
  // taking registers.
  template <class Work, class Compute> static INLINE void run(Work& work, Compute compute) {
    const int warpgroup = warpgroup_index();
    if (warpgroup == 0) {
      take_registers<kLoaderRegisters>();
      if (uniform_warp_index() < kLandingWarps) work.template load<Side::kLoading>();
    } else if (kHasSplitter && warpgroup == kWarpgroups - 1) {
      take_registers<kSplitterRegisters>();
      work.template load<Side::kSplitting>();
    } else {
      compute(warpgroup - 1);
    }
  }
};
