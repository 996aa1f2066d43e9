// Brings a slice of one side's factors into a stage of the backward pass.
#pragma once

#include "flash/kernels/visit_feed.cuh"

// Factor 0 is that of the scores, and factor 1 that of their gradient.
template <int kBegin_, int kEnd_> struct Factors {
  static constexpr int kBegin = kBegin_, kEnd = kEnd_;
};

// Beside one computing warpgroup, the loader has the registers for all of a stage's float32 squares. It then fetches
// them on construction, so that they travel while the stage is still in use.
template <class Config, class Gather, class Which> struct FactorLoad {
  using Element = typename Config::Element;
  static constexpr int kPadded = whole_panels(Config::kDepth), kPanels = kPadded / kPanel;
  static constexpr bool kFetches = ALL_ALIGNED && kSame<Element, float> && Config::kRows == kTileRows;

  const GradientParams<Config>& p;
  const TiledMatrix<Element>* const side;
  const Position at;
  const bool exists;
  const int slice;
  typename Gather::Fetched squares[2][kPanels];

  INLINE FactorLoad(const GradientParams<Config>& p, const TiledMatrix<Element>* side, Position at, bool exists, int slice)
      : p(p), side(side), at(at), exists(exists), slice(slice) {
    UNROLL for (int factor = Which::kBegin; kFetches && factor < Which::kEnd; ++factor) {
      UNROLL for (int panel = 0; panel < kPanels; ++panel)
        squares[factor][panel] = Gather::fetch(row(factor), 0, panel * kPanel);
    }
  }

  template <class Stage> INLINE void put(Stage stage) const {
    if constexpr (kFetches) {
      UNROLL for (int factor = Which::kBegin; factor < Which::kEnd; ++factor) {
        UNROLL for (int panel = 0; panel < kPanels; ++panel)
          Gather::put(stage, 0, factor * kPadded + panel * kPanel, squares[factor][panel]);
      }
    } else {
      // Rolled, or the addresses of both factors would outgrow the loader's registers.
      KEEP_ROLLED for (int factor = Which::kBegin; factor < Which::kEnd; ++factor)
        Gather::template load<kPadded, 2>(stage, 0, factor * kPadded, row(factor));
    }
  }

 private:
  INLINE Region<Element> row(int factor) const {
    const auto [part, column] = factor ? PartColumn{kMixing, slice * Config::kDepth} : p.place_of(slice);
    return only_if(exists, side[part].from(at.moved(0, column)));
  }
};
