// Applies a function to arrays that run along different axes in memory. A block takes a square across both axes, reads
// each input along its own, and writes the result's rows.
#pragma once

#include "elementwise/kernels/functions.cuh"
#include "tiles/square.cuh"

template <class Config> struct MapSquares {
  using Element = typename Config::Element;
  using Share = SquareShare<Element>;
  static constexpr int kThreads = kSquareThreads, kInputs = Config::kInputs;

  struct Params {
    Matrix<Element> result, inputs[kInputs];
    Divisor across, down, heads;
  };

  static INLINE void run(const Params& p) {
    FlatIndex index{blockIdx.x};
    const int first_column = index.take(p.across) * kSquareSide, first_row = index.take(p.down) * kSquareSide;
    const int head = index.take(p.heads);
    const Position at{int(index.rest), head, first_row, first_column};
    SharedSquare* const squares = reinterpret_cast<SharedSquare*>(shared_memory);
    ptx::follow_previous_kernel();
    const Share first(p.inputs[0].from(at));
    if constexpr (kInputs == 2) Share(p.inputs[1].from(at)).store(squares[1]);
    first.store(squares[0]);
    __syncthreads();

    const int row = Share::first_line(), column = Share::place_in_line();
    const Region<Element> region = p.result.from(at.moved(row, column));
    const int rows = region.columns > 0 ? lesser(region.rows, kSquareSide) : 0;
    Element* target = region.corner;
    UNROLL_BY(4) for (int below = 0; below < rows; below += Share::kLineStep) {
      const auto argument = [&](int input) INLINE_LAMBDA { return squares[input][row + below][column]; };
      write_rounded(target, evaluate<Config>(argument));
      target += Share::kLineStep * region.row_stride;
    }
  }
};
