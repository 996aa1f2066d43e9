// Tiles whose streams would keep the GPU waiting are shared among several blocks. Share i of n takes the blocks whose
// numbers leave the remainder i, so shares are equally heavy and do not depend on pruning. The warp that finishes
// last adds all shares in the order of their numbers.
#pragma once

#include "flash/kernels/stash.cuh"
#include "flash/kernels/visits.cuh"

struct Shares {
  Matrix<float> stashes;  // a slot for each share, and then for kernels that stash all sums one for each block
  Matrix<int> arrivals;   // a row for each shared tile, with a count for each warp
  Divisor count;
  int first_ticket, slots;  // so many tickets from that one on stand for shares

  template <class Visits> INLINE Visit first_visit(const Visits& visits, int ticket) const {
    const int slot = ticket - first_ticket, earlier_slots = lesser(greater(slot, 0), slots);
    Visit visit = visits.first(ticket - earlier_slots + count.divide(earlier_slots));
    visit.slot = slot >= 0 && slot < slots ? slot : -1;
    return visit;
  }

  // Adding the visit's index spreads a tile's short visits over the shares.
  template <int kBlock> INLINE void take_share(Visit& visit) const {
    visit.step = kBlock;
    if (visit.slot < 0) return;
    const int skipped = (visit.slot + count - (u32(visit.stream.begin) / kBlock + visit.index) % count) % count;
    visit.stream.begin += lesser(skipped * kBlock, visit.stream.end - visit.stream.begin);
    visit.step *= count;
  }

  INLINE Stash stash(int slot) const { return {stashes, slot < 0 ? slots + int(blockIdx.x) : slot}; }

  // Call once this warp has stashed its share.
  INLINE bool is_last(int slot) const {
    ptx::fence_global_memory();
    __syncwarp();
    int earlier = 0;
    if (lane_index() == 0) earlier = atomicAdd(arrivals.from({0, 0, int(count.divide(slot)), Stash::warp()}).corner, 1);
    if (uniform(earlier) != count - 1) return false;
    ptx::fence_global_memory();
    return true;
  }

  // Fresh sums a panel at a time: ptxas spills if this rare path refills the main loop's accumulators.
  template <int kColumns = kPanel> INLINE Accumulator<kColumns> total(int slot, int place) const {
    const int first = slot < 0 ? -1 : count.divide(slot) * count, end = slot < 0 ? 0 : first + count;
    Accumulator<kColumns> sums;
    sums.clear();
    UNROLL_BY(2) for (int share = first; share < end; ++share) stash(share).add_to(place, sums);
    return sums;
  }
};
