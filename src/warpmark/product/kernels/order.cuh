// Which part of the result a block or a thread takes. product/launches.py packs these structs.
#pragma once

#include "product/kernels/epilogue.cuh"
#include "tiles/product_stream.cuh"

template <class Config> using ResultOf = typename Choose<Config::kWritesPieces, float, typename Config::Element>::Type;

// A tile or an element of the result, and the slabs along K that are summed for it in one go.
struct Item {
  Position at;
  int first_depth, slabs;
  Position piece_at;  // in the scratch that holds the pieces of a split sum

  template <class Config> INLINE Position target() const { return Config::kWritesPieces ? piece_at : at; }
  INLINE Position place(int row, int column) const { return {at.batch, at.head, row, column}; }

  // An operand's vectors run along K. They are its rows, or if transposed its columns.
  template <bool kTransposed> INLINE Position corner(int vector, int depth) const {
    return kTransposed ? place(depth, vector) : place(vector, depth);
  }
  // Those from `first` on, as rows.
  template <bool kTransposed, class Source> INLINE auto vectors(const Source& operand, int first) const {
    const auto region = operand.from(corner<kTransposed>(first, first_depth));
    return kTransposed ? region.transposed() : region;
  }
};

// Tiles go down bands of rows and then across, so that the blocks at work together share their operands in L2.
// A cluster takes tiles that lie below one another, and counts here as one tall tile.
struct TileOrder {
  int items;
  Divisor matrix_tiles, pieces, heads, band_tiles, band_rows, last_band_rows;
  int last_band, piece_slabs, slabs;

  template <int kRows, int kColumns, int kBlocks> INLINE Item locate(u32 number) const {
    FlatIndex index{number};
    FlatIndex band{u32(index.take(matrix_tiles))};
    const int piece = index.take(pieces), matrix = index.rest, head = index.take(heads);
    FlatIndex column{u32(band.take(band_tiles))};
    const int tall_row = column.take(band.rest == last_band ? last_band_rows : band_rows) + band.rest * band_rows;
    const int row = (tall_row * kBlocks + blockIdx.x % kBlocks) * kRows, first_column = column.rest * kColumns;
    return {{int(index.rest), head, row, first_column},
            piece * piece_slabs * kPanel,
            lesser(piece_slabs, slabs - piece * piece_slabs),
            {matrix, piece, row, first_column}};
  }
};

// The parameters of a kernel whose operands suit TMA. Its result may not.
template <class Config, class Loaded = typename Config::Element> struct TiledProduct {
  using Result = ResultOf<Config>;
  static constexpr int kBlocks = Config::kClusterBlocks;

  TiledMatrix<Loaded> a, b;
  typename Choose<Config::kResultHasBoxes, TiledMatrix<Result>, Matrix<Result>>::Type result;
  typename Config::Steps epilogue;
  TileOrder order;

  INLINE Factor<Loaded, Config::kTransposedA> left(const Item& item) const {
    return {a, item.corner<Config::kTransposedA>(item.at.row, item.first_depth)};
  }
  INLINE Factor<Loaded, Config::kTransposedB> right(const Item& item) const {
    return {b, item.corner<Config::kTransposedB>(item.at.column, item.first_depth)};
  }
  INLINE TileEpilogue<typename Config::Steps, Config::kColumns> begin_epilogue(const Item& item, int first_row) const {
    return {epilogue, item.target<Config>().moved(first_row, 0)};
  }
  template <class Visit> INLINE void for_each_item(Visit visit) const {
    KEEP_ROLLED for (u32 number = blockIdx.x / kBlocks; number < order.items; number += gridDim.x / kBlocks)
      visit(order.template locate<Config::kRows, Config::kColumns, kBlocks>(number));
  }
};

// For kernels that work on single elements of the result.
struct ElementOrder {
  i64 elements;
  Divisor columns, rows, pieces, heads;

  template <class Count> INLINE Item locate(Count number, int piece_slabs) const {
    FlatIndexOf<Count> index{number};
    const int column = index.take(columns), row = index.take(rows), piece = index.take(pieces);
    const int matrix = index.rest, head = index.take(heads);
    const int batch = index.rest;
    return {{batch, head, row, column}, piece * piece_slabs * kPanel, piece_slabs, {matrix, piece, row, column}};
  }
};
