// Loads and stores tiles whose rows lie anywhere in an array.
#pragma once

#include "tiles/load.cuh"
#include "tiles/registers.cuh"

// A warpgroup's loads of 64 or 128 rows. Each lane finds one of its warp's rows, and the lanes that load it ask
// that one, so that a page lookup happens once for a row.
template <class Element, class Format, int kRows, bool kReadsOnce = false> struct RowGather {
  using Square = SharedTile<Format, kBoxRows, kPanel>;
  using Walk = SquareWalk<Element, Square>;
  static constexpr int kWarpRows = Walk::kRowStep / kWarpgroupWarps, kPasses = kRows / Walk::kRowStep;

  // The row that this lane must find.
  static INLINE int row() {
    const u32 index = lane_index() % (kRows / kWarpgroupWarps);
    return index / kWarpRows * Walk::kRowStep + warp_in_group() * kWarpRows + index % kWarpRows;
  }

  // Fills kColumns of a tile from (first_row, first_column) on. `found` starts at the first element to load from
  // this lane's row; without rows it gives zeros. The caller then calls `publish`.
  // Each of the kInFlight passes costs the loader registers.
  template <int kColumns, int kInFlight = kPasses, class Tile>
  static INLINE void load(Tile tile, int first_row, int first_column, const Region<Element>& found) {
    u32 target = tile.at(0, first_row + Walk::row(0), first_column + Walk::column(0));
    // ptxas makes an illegal instruction of a copy with a hint if it can tell that a part of the address is uniform.
    if constexpr (kReadsOnce) target = __shfl_sync(~0u, target, lane_index());
    if constexpr (kIsNative<Element, Format>) {
      if (found.has_vectors) {
        UNROLL_BY(kInFlight) for (int pass = 0; pass < kPasses; ++pass) {
          const Region<Element> piece = piece_of(found, pass, 0);
          UNROLL for (int panel = 0; panel < kColumns / kPanel; ++panel) {
            ptx::copy_async<kReadsOnce>(target + Walk::pass_offset(pass) + panel * Tile::kPanelBytes,
                                        piece.corner + panel * kPanel, piece.holds(0, panel * kPanel));
          }
        }
        return;
      }
    }
    KEEP_ROLLED for (int square = 0; square < kRows / kBoxRows * kColumns / kPanel; ++square) {
      const int band = square % (kRows / kBoxRows), column = square / (kRows / kBoxRows) * kPanel;
      put(tile, first_row + band * kBoxRows, first_column + column, fetch(found, band, column));
    }
  }

  // The two halves of a load through registers, for loaders that have room for several squares in flight.
  struct Fetched {
    Vector<Element> vectors[Walk::kPasses];
  };
  static INLINE Fetched fetch(const Region<Element>& found, int band, int column) {
    Fetched square;
    UNROLL for (int pass = 0; pass < Walk::kPasses; ++pass)
      square.vectors[pass] = piece_of(found, band * Walk::kPasses + pass, column).read_vector();
    return square;
  }
  template <class Tile> static INLINE void put(Tile tile, int row, int column, const Fetched& square) {
    SquareWalk<Element, Tile>::store({tile.unswizzled(0, row, column)}, 0, square.vectors);
  }

  static INLINE void publish(const Vacancy& stage) {
    if constexpr (kIsNative<Element, Format>) ptx::expect_copies(stage.filled);
    if constexpr (!kIsNative<Element, Format> || !ALL_ALIGNED) ptx::fence_shared_stores();
    stage.publish();
  }

  // Loads that split have one square in flight, so they ask L2 for a row some time before they need it.
  static INLINE void prefetch(const Region<Element>& found) {
    if constexpr (!kIsNative<Element, Format>) {
      constexpr int kLine = 128 / sizeof(Element), kTwins = kWarpgroupThreads / kRows;  // lanes that found this row
      KEEP_ROLLED for (int column = lane_index() * kTwins / 32 * kLine; found.holds(0, column); column += kTwins * kLine)
        ptx::prefetch_to_l2(found.at(0, column));
    }
  }

 private:
  // This thread's vector of a pass.
  static INLINE Region<Element> piece_of(Region<Element> found, int pass, int first_column) {
    const u64 start = found.rows > 0 ? u64(found.corner) : 0;
    const u64 row_start = __shfl_sync(~0u, start, pass * kWarpRows + lane_index() * kWarpRows / 32);
    const int column = first_column + Walk::column(0);
    found.corner = reinterpret_cast<Element*>(row_start) + column * found.column_stride;
    found.rows = row_start != 0;
    found.columns -= column;
    return found;
  }
};

// Writes the upper or the lower of this thread's two rows. The four lanes of a row trade values until each has
// whole vectors, so the whole warp must call this.
template <class Element, int kColumns>
INLINE void scatter_row(Region<Element> row, const Accumulator<kColumns>& source, int half) {
  constexpr int kWidth = Vector<Element>::kWidth, kPairs = kWidth / 2, kPairWords = 4 / kPairs;
  const int lane = lane_index() % 4, column = lane % kPairs * 8 + lane / kPairs * kWidth;
  row.corner = row.at(0, column);
  row.columns -= column;
  UNROLL for (int first = 0; first < kColumns; first += 4 * kWidth) {
    float values[kWidth];
    UNROLL for (int i = 0; i < kWidth; ++i) {
      const int index = first / 2 + i / 2 * 4 + half * 2 + i % 2;
      values[i] = index < source.kCount ? source[index] : 0.f;
    }
    Vector<Element> vector = Vector<Element>::rounded(values);
    UNROLL for (int bit = 1; bit < kPairs; bit *= 2) {
      UNROLL for (int low = 0; low < 4; ++low) {
        if (low & bit * kPairWords) continue;
        u32 &kept_by_even = vector.words[low], &kept_by_odd = vector.words[low + bit * kPairWords];
        const u32 received = __shfl_xor_sync(~0u, lane & bit ? kept_by_even : kept_by_odd, bit);
        kept_by_even = lane & bit ? received : kept_by_even;
        kept_by_odd = lane & bit ? kept_by_odd : received;
      }
    }
    if (first + 4 * kWidth <= kColumns || first + column < kColumns) row.write_vector(vector);
    row.corner = row.at(0, 4 * kWidth);
    row.columns -= 4 * kWidth;
  }
}
