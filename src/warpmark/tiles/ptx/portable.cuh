// What compute capability 8.0 offers in place of Hopper's instructions.
#pragma once

#include "tiles/basics.cuh"

namespace ptx {

INLINE void admit_next_kernel() {}
INLINE void await_previous_kernel() {}
INLINE void follow_previous_kernel() {}
template <int, int = 0> INLINE void set_register_count() {}
INLINE void fence_shared_stores() {}

}  // namespace ptx
