// The functions of the elementwise operations, beside those of activation.cuh.
#pragma once

#include "tiles/activation.cuh"

struct Add {
  template <class Element> static INLINE float of(float x, float y) { return x + y; }
};

struct Multiply {
  template <class Element> static INLINE float of(float x, float y) { return x * y; }
};

// `input(n)` gives argument n.
template <class Config, class Input> INLINE float evaluate(Input input) {
  using Element = typename Config::Element;
  if constexpr (Config::kInputs == 1) return Config::Function::template of<Element>(input(0));
  else return Config::Function::template of<Element>(input(0), input(1));
}
