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

#define SUM_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUM_NAMES_32 SUM_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUM_NAMES_48 SUM_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUM_NAMES_64 SUM_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUM_NAMES_80 SUM_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUM_NAMES_96 SUM_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUM_NAMES_112 SUM_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUM_NAMES_128 SUM_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SUM_NAMES_144 SUM_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SUM_NAMES_160 SUM_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SUM_NAMES_176 SUM_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SUM_NAMES_192 SUM_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SUM_NAMES_208 SUM_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define SUM_NAMES_224 SUM_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define SUM_NAMES_240 SUM_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define SUM_NAMES_256 SUM_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define SUMS_8(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_8(i), SUMS_8(i + 4)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 8)
#define SUMS_48(i) SUMS_16(i), SUMS_32(i + 8)
#define SUMS_64(i) SUMS_16(i), SUMS_48(i + 8)
#define SUMS_80(i) SUMS_16(i), SUMS_64(i + 8)
#define SUMS_96(i) SUMS_16(i), SUMS_80(i + 8)
#define SUMS_112(i) SUMS_16(i), SUMS_96(i + 8)
#define SUMS_128(i) SUMS_16(i), SUMS_112(i + 8)
#define SUMS_144(i) SUMS_16(i), SUMS_128(i + 8)
#define SUMS_160(i) SUMS_16(i), SUMS_144(i + 8)
#define SUMS_176(i) SUMS_16(i), SUMS_160(i + 8)
#define SUMS_192(i) SUMS_16(i), SUMS_176(i + 8)
#define SUMS_208(i) SUMS_16(i), SUMS_192(i + 8)
#define SUMS_224(i) SUMS_16(i), SUMS_208(i + 8)
#define SUMS_240(i) SUMS_16(i), SUMS_224(i + 8)
#define SUMS_256(i) SUMS_16(i), SUMS_240(i + 8)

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

DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

}  // namespace ptx
