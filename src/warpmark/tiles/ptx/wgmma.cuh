// The warpgroup matrix instruction, generated for each width, number type and place of its first operand.
#pragma once

#include "tiles/basics.cuh"

namespace ptx {

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending> INLINE void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving a register's arithmetic across the calls above.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

#define SUM_NAMES_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUM_NAMES_128 SUM_NAMES_64 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUM_NAMES_192 SUM_NAMES_128 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define SUM_NAMES_256 SUM_NAMES_192 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define SUMS_8(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 4), SUMS_8(i + 8), SUMS_8(i + 12)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 16)
#define SUMS_128(i) SUMS_64(i), SUMS_64(i + 32)
#define SUMS_192(i) SUMS_128(i), SUMS_64(i + 64)
#define SUMS_256(i) SUMS_128(i), SUMS_128(i + 64)

#define WGMMA_OPENING(width, type, flag) \
  "{ .reg .pred keep; setp.ne.b32 keep, %" #flag ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type " {" SUM_NAMES_##width "}, "

// n0 to n6 are the numbers of the operands that follow the sums.
#define DEFINE_WGMMA_FOR(Number, type, width, n0, n1, n2, n3, n4, n5, n6) \
  template <bool kTransposedA, bool kTransposedB> \
  INLINE void wgmma(Number, float (&sums)[width / 2], u64 a, u64 b, bool accumulates) { \
    asm volatile(WGMMA_OPENING(width, type, n0) "%" #n3 ", %" #n1 ", keep, 1, 1, %" #n4 ", %" #n2 "; }" \
                 : SUMS_##width(0) \
                 : "r"(int(accumulates)), "l"(b), "n"(int(kTransposedB)), "l"(a), "n"(int(kTransposedA))); \
  } \
  template <bool, bool kTransposedB> \
  INLINE void wgmma(Number, float (&sums)[width / 2], const u32* a, u64 b, bool accumulates) { \
    asm volatile(WGMMA_OPENING(width, type, n0) \
                 "{%" #n3 ", %" #n4 ", %" #n5 ", %" #n6 "}, %" #n1 ", keep, 1, 1, %" #n2 "; }" \
                 : SUMS_##width(0) \
                 : "r"(int(accumulates)), "l"(b), "n"(int(kTransposedB)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])); \
  }
#define DEFINE_WGMMA(...) DEFINE_WGMMA_FOR(float16, "f16", __VA_ARGS__) DEFINE_WGMMA_FOR(bfloat16, "bf16", __VA_ARGS__)

DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace ptx
