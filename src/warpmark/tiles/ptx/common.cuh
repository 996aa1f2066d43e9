// Instructions of every supported GPU. Shared memory is named by 32-bit addresses.
#pragma once

#include "tiles/basics.cuh"

extern __shared__ __align__(1024) unsigned char shared_memory[];

namespace ptx {

INLINE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

template <class Number> INLINE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kSame<Number, float16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

INLINE float widen_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INLINE float exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

INLINE float greater_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

INLINE u32 greatest_in_warp(u32 value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// Of two bfloat16 pairs, the greater or lesser magnitudes, with any signs. NaN counts as absent.
#if __CUDA_ARCH__ >= 860
#define BY_SIZE(choice) choice ".xorsign.abs.bf16x2 %0, %1, %2;"
#else
#define BY_SIZE(choice) "{ .reg .b32 a, b; abs.bf16x2 a, %1; abs.bf16x2 b, %2; " choice ".bf16x2 %0, a, b; }"
#endif
INLINE u32 greater_sizes(u32 a, u32 b) {
  asm(BY_SIZE("max") : "=r"(a) : "r"(a), "r"(b));
  return a;
}
INLINE u32 lesser_sizes(u32 a, u32 b) {
  asm(BY_SIZE("min") : "=r"(a) : "r"(a), "r"(b));
  return a;
}

// Releases this thread's writes to other blocks, and acquires theirs. It costs less than __threadfence.
INLINE void fence_global_memory() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

INLINE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// What is read once leaves L2 first.
INLINE void load_global_once(u32 (&words)[4], const void* source) {
  asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(source));
}

// The compiler sometimes splits a plain assignment into four stores.
INLINE void store_global(void* target, const u32 (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]),
               "r"(words[3]) : "memory");
}

template <int kWords> INLINE void store_shared(u32 address, const u32* words) {
  if constexpr (kWords == 1) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(words[0]) : "memory");
  } else if constexpr (kWords == 2) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(words[0]), "r"(words[1]) : "memory");
  } else {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3]) : "memory");
  }
}

INLINE void load_shared(u32 (&words)[4], u32 address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

INLINE float load_shared(u32 address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

// Copies 16 bytes, or writes 16 zeros without reading.
template <bool kReadsOnce = false> INLINE void copy_async(u32 target, const void* source, bool reads) {
  if constexpr (kReadsOnce) {
    asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
                 "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, policy; }" ::"r"(target), "l"(source),
                 "r"(reads ? 16 : 0) : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(reads ? 16 : 0)
                 : "memory");
  }
}

INLINE void copy_word_async(u32 target, const void* source, bool reads) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(reads ? 4 : 0)
               : "memory");
}

INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Holds the barrier's phase open until this thread's copies have landed.
INLINE void expect_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Loads four 8x8 matrices; each lane names one row of one of them.
template <bool kTransposed> INLINE void load_matrices(u32* words, u32 address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
  }
}

#define DEFINE_MMA(Number, type) \
  INLINE void mma(Number, float* sums, const u32* a, u32 b0, u32 b1) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32" \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)); \
  }
DEFINE_MMA(float16, "f16")
DEFINE_MMA(bfloat16, "bf16")

// True in one lane of a warp, always the same one.
INLINE bool is_elected() {
#if HOPPER
  u32 elected;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.b32 %0, 1, 0, chosen; }" : "=r"(elected));
  return elected;
#else
  return lane_index() == 0;
#endif
}

INLINE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts toward another warp's sync_threads without waiting.
INLINE void signal_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

INLINE void init_barrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void arrive(u32 barrier) {
  asm volatile("{ .reg .b64 phase; mbarrier.arrive.shared.b64 phase, [%0]; }" ::"r"(barrier) : "memory");
}

#if HOPPER
#define MBARRIER_POLL "try_wait"
#else
#define MBARRIER_POLL "test_wait"
#endif

INLINE bool has_passed(u32 barrier, u32 parity) {
  u32 has;
  asm volatile("{ .reg .pred over; mbarrier.test_wait.parity.shared.b64 over, [%1], %2; selp.b32 %0, 1, 0, over; }"
               : "=r"(has) : "r"(barrier), "r"(parity) : "memory");
  return has;
}

// Returns once the barrier's phase of this parity is over.
INLINE void wait_barrier(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred over;\n"
               "POLL: mbarrier." MBARRIER_POLL ".parity.shared.b64 over, [%0], %1;\n"
               "@!over bra POLL; }" ::"r"(barrier), "r"(parity) : "memory");
}

}  // namespace ptx
