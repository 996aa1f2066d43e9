// One fused pass through time for a slice of the state that fits a warpgroup's registers:
//
//   output_t = state_t query_t, with the state of state.cuh, forward or backward in time.
//
// The context and each gradient are this pass over different arrays. Two warpgroups compute: one carries the
// state, and one forms the outputs.
#pragma once

#include "recurrent/kernels/sweep_carrier.cuh"
#include "recurrent/kernels/sweep_output.cuh"

template <class Config> using SweepCrew = Crew<typename Config::Element, 2, Config::kResidentBlocks>;

template <class Stages> INLINE void sweep(Stages&& stages) {
  using Team = Crew<typename Stages::Element, 2, Stages::kResidentBlocks>;
  constexpr int kCarried = Stages::kBands * Stages::kDepth / 2 * (1 + Stages::kMayHaveTerms);
  constexpr int kCarrierRegisters = Stages::kResidentBlocks > 1 ? 104
                                    : kCarried <= 64            ? 208
                                    : Stages::kMayHaveTerms     ? 248
                                                                : 232;
  begin_work();
  Team::run(stages, [&](int index) INLINE_LAMBDA {
    if (index == 0) {
      Team::template take_registers<kCarrierRegisters>();
      SweepCarrier<Stages>(stages).carry_states();
    } else {
      Team::template take_registers<Team::kRegistersLeft - kCarrierRegisters>();
      SweepOutput<Stages>(stages).form_outputs();
    }
  });
}
