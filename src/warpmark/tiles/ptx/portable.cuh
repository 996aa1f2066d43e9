// What compute capability 8.0 offers in place of Hopper's instructions.
#pragma once

#include "tiles/basics.cuh"

namespace ptx {

INLINE void follow_previous_kernel() {}
template <int, int = 0> INLINE void set_register_count() {}
INLINE void fence_shared_stores() {}

#define DEFINE_MMA(Number, type) \
  INLINE void mma(Number, float* sums, const u32* a, u32 b0, u32 b1) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32" \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)); \
  }
DEFINE_MMA(float16, "f16")
DEFINE_MMA(bfloat16, "bf16")

}  // namespace ptx
