// Runs a kernel's blocks one after another on the CPU, each thread as a fiber. A warp runs until it blocks and
// the next is drawn at random, so a missing barrier shows as a wrong result and a wrong one as a deadlock.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) float2 { float x, y; };
struct Index { unsigned x; };
static Index threadIdx, blockIdx, gridDim;
alignas(1024) static unsigned char shared_memory[228 * 1024];

inline float __fdividef(float a, float b) { return a / b; }
#define __logf logf
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t(high) << 32 | low) >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

namespace emulator {

constexpr int kMostThreads = 512, kStackBytes = 256 * 1024;

struct Fiber {
  jmp_buf place;
  ucontext_t start;
  const unsigned* watched;  // the fiber sleeps while this word equals `unchanged`
  unsigned unchanged, exchanges;
  bool started, done;
};

struct Rendezvous {
  unsigned arrived, generation;
};

static Fiber fibers[kMostThreads];
static char stacks[kMostThreads][kStackBytes];
static jmp_buf scheduler;
static Rendezvous warps[kMostThreads / 32], named_barriers[16];
static unsigned thread_count, shared_bytes;
static const char* fault;
static void (*run_thread)();

inline void fail(const char* message) {
  fault = message;
  _longjmp(scheduler, 1);
}

inline void sleep_while(const unsigned& word, unsigned unchanged) {
  if (word != unchanged) return;
  Fiber& fiber = fibers[threadIdx.x];
  fiber.watched = &word;
  fiber.unchanged = unchanged;
  if (!_setjmp(fiber.place)) _longjmp(scheduler, 1);
}

// Returns whether this thread was the last one to come.
inline bool join(Rendezvous& rendezvous, unsigned threads) {
  if (++rendezvous.arrived < threads) return false;
  rendezvous = {0, rendezvous.generation + 1};
  return true;
}

inline void meet(Rendezvous& rendezvous, unsigned threads) {
  if (!join(rendezvous, threads)) sleep_while(rendezvous.generation, rendezvous.generation);
}

// Every lane offers up to six words and gets all lanes' offers.
using Offers = unsigned[32][6];
inline const Offers& exchange(const unsigned* words, int count) {
  static Offers tables[kMostThreads / 32][2];
  Offers& offers = tables[threadIdx.x / 32][fibers[threadIdx.x].exchanges++ % 2];
  memcpy(offers[threadIdx.x % 32], words, 4 * count);
  meet(warps[threadIdx.x / 32], 32);
  return offers;
}

inline unsigned char* shared_at(unsigned address, unsigned bytes) {
  if (address + bytes > shared_bytes) fail("shared memory out of bounds");
  if (address % bytes) fail("misaligned shared memory access");
  return shared_memory + address;
}

inline void fiber_main() {
  run_thread();
  fibers[threadIdx.x].done = true;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline bool resume(unsigned thread) {
  Fiber& fiber = fibers[thread];
  if (fault || fiber.done || (fiber.started && *fiber.watched == fiber.unchanged)) return false;
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return true;
  if (fiber.started) _longjmp(fiber.place, 1);
  fiber.started = true;
  getcontext(&fiber.start);
  fiber.start.uc_stack = {.ss_sp = stacks[thread], .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&fiber.start, fiber_main, 0);
  setcontext(&fiber.start);
  return true;
}

inline bool run_warp(unsigned warp) {
  for (bool has_run = false;; has_run = true) {
    bool moved = false;
    for (unsigned lane = 0; lane < 32; ++lane) moved |= resume(warp * 32 + lane);
    if (!moved) return has_run;
  }
}

inline void run_block() {
  memset(shared_memory, 0xff, shared_bytes);
  memset(warps, 0, sizeof warps);
  memset(named_barriers, 0, sizeof named_barriers);
  for (Fiber& fiber : fibers) fiber.started = fiber.done = fiber.exchanges = 0;
  const unsigned warp_count = thread_count / 32;
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned i = 0, first = rand(); i < warp_count && !moved; ++i) moved = run_warp((first + i) % warp_count);
  }
  for (unsigned thread = 0; thread < thread_count && !fault; ++thread) {
    if (!fibers[thread].done) fault = "deadlock";
  }
}

// Returns what went wrong, or null.
template <class Kernel> const char* launch(const void* bytes, unsigned size, unsigned blocks, unsigned shared) {
  static typename Kernel::Params params;
  if (size != sizeof params) return "the parameters' size differs from the kernel's";
  memcpy(&params, bytes, size);
  run_thread = [] { Kernel::run(params); };
  thread_count = Kernel::kThreads, shared_bytes = shared, gridDim.x = blocks, fault = nullptr;
  srand(blocks);
  for (unsigned block = 0; block < blocks && !fault; ++block) {
    blockIdx.x = blocks - 1 - block;
    run_block();
  }
  return fault;
}

}  // namespace emulator

inline void __syncwarp() { emulator::meet(emulator::warps[threadIdx.x / 32], 32); }
inline void __syncthreads() { emulator::meet(emulator::named_barriers[0], emulator::thread_count); }
inline bool __syncthreads_or(unsigned vote) {
  static bool votes[emulator::kMostThreads];
  votes[threadIdx.x] = vote;
  __syncthreads();
  vote = memchr(votes, true, emulator::thread_count) != nullptr;
  __syncthreads();
  return vote;
}
template <class T> T __shfl_sync(unsigned, T value, int lane) {
  unsigned words[2];
  memcpy(words, &value, sizeof value);
  memcpy(&value, emulator::exchange(words, 2)[lane], sizeof value);
  return value;
}
template <class T> T __shfl_xor_sync(unsigned, T value, int mask) {
  return __shfl_sync(0, value, threadIdx.x % 32 ^ mask);
}
inline bool __any_sync(unsigned, unsigned vote) {
  for (const auto& offer : emulator::exchange(&vote, 1)) vote |= offer[0];
  return vote;
}
inline unsigned __ballot_sync(unsigned, unsigned vote) {
  const emulator::Offers& offers = emulator::exchange(&vote, 1);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(offers[lane][0] != 0) << lane;
  return votes;
}
inline int atomicAdd(int* counter, int step) { return (*counter += step) - step; }
