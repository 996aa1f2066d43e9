// Hopper's copy engine, clusters, register hand-over and overlapped launches.
#pragma once

#include "tiles/basics.cuh"

namespace ptx {

// A kernel may start once every block of its predecessor has admitted it.
INLINE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
INLINE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Nothing may touch global memory before this call.
INLINE void follow_previous_kernel() { admit_next_kernel(), await_previous_kernel(); }

// A block starts with the registers shared evenly. Two warpgroups already have as many as a thread can use.
template <int kRegisters, int kThreads = 384> INLINE void set_register_count() {
  if constexpr (kThreads <= 256) return;
  else if constexpr (kRegisters < 65536 / kThreads / 8 * 8)
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  else asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Makes this thread's shared-memory stores visible to the tensor cores and the copy engine.
INLINE void fence_shared_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void store_matrices(u32 address, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

template <class Number> INLINE u32 multiply_pairs(u32 a, u32 b) {
  u32 product;
  if constexpr (kSame<Number, float16>) asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  else asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

INLINE void expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void load_box(u32 target, const void* map, int column, int row, int head, int batch, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(target), "l"(map), "r"(column), "r"(row), "r"(head),
               "r"(batch), "r"(barrier) : "memory");
}

// Fills the same place, and counts on the same barrier, in each of a cluster's first kBlocks blocks.
template <int kBlocks>
INLINE void load_box_for_cluster(u32 target, const void* map, int column, int row, int head, int batch, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target), "l"(map), "r"(column), "r"(row), "r"(head),
               "r"(batch), "r"(barrier), "h"(u16((1 << kBlocks) - 1)) : "memory");
}

INLINE void arrive_in_block(u32 barrier, int block) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
               "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier), "r"(block) : "memory");
}

// Also makes each block's new barriers visible to the others.
INLINE void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;\n"
               "barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

INLINE void prefetch_box(const void* map, int column, int row, int head, int batch) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map), "r"(column), "r"(row),
               "r"(head), "r"(batch) : "memory");
}

INLINE void store_box(u32 source, const void* map, int column, int row, int head, int batch, bool adds) {
  if (adds) {
    asm volatile("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
                 ::"r"(source), "l"(map), "r"(column), "r"(row), "r"(head), "r"(batch) : "memory");
  } else {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
                 ::"r"(source), "l"(map), "r"(column), "r"(row), "r"(head), "r"(batch) : "memory");
  }
}

INLINE void commit_box_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's committed box stores have read their shared memory.
INLINE void wait_box_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

}  // namespace ptx
