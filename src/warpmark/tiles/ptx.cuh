// Every machine instruction that the tile layer names. HOPPER is 1 where wgmma and TMA are used.
#pragma once

#include "tiles/ptx/common.cuh"
#if HOPPER
#include "tiles/ptx/hopper.cuh"
#include "tiles/ptx/wgmma.cuh"
#else
#include "tiles/ptx/portable.cuh"
#endif
