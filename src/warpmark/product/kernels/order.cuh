// Which part of the result a block or a thread takes. product/launches.py packs these structs.
#pragma once

#include "product/kernels/epilogue.cuh"
#include "tiles/product_stream.cuh"

// A tile of the result, and the slabs along K that one block sums for it.
struct Item {
  Position at;
  int first_depth, slabs;
  Position piece_at;  // in the scratch that holds the pieces of a split sum
};

// Tiles go down bands of rows and then across, so that the blocks at work together share their operands in L2.
// A cluster takes tiles that lie below one another, and counts here as one tall tile.
struct TileOrder {
  int items;
  Divisor matrix_tiles, pieces, heads, band_tiles, band_rows, last_band_rows;
  int last_band, piece_slabs, slabs;

  template <int kRows, int kColumns, int kBlocks, class Visit> INLINE void for_each(Visit visit) const {
    KEEP_ROLLED for (u32 number = blockIdx.x / kBlocks; number < items; number += gridDim.x / kBlocks) {
      FlatIndex index{number};
      FlatIndex band{u32(index.take(matrix_tiles))};
      const int piece = index.take(pieces), matrix = index.rest, head = index.take(heads);
      FlatIndex column{u32(band.take(band_tiles))};
      const int tall_row = column.take(band.rest == last_band ? last_band_rows : band_rows) + band.rest * band_rows;
      const int row = (tall_row * kBlocks + blockIdx.x % kBlocks) * kRows, first_column = column.rest * kColumns;
      visit(Item{{int(index.rest), head, row, first_column},
                 piece * piece_slabs * kPanel,
                 lesser(piece_slabs, slabs - piece * piece_slabs),
                 {matrix, piece, row, first_column}});
    }
  }
};

// The parameters of a kernel that works in tiles. Each operand is stored with its rows or its columns along K.
template <class Config> struct TiledProduct {
  using Element = typename Config::Element;
  using Result = typename Choose<Config::kWritesPieces, float, Element>::Type;

  TiledMatrix<Element> a, b;
  TiledMatrix<Result> result;
  typename Config::Steps epilogue;
  TileOrder order;

  INLINE Factor<Element, Config::kTransposedA> left(const Item& item) const {
    return {a, corner<Config::kTransposedA>(item, item.at.row)};
  }
  INLINE Factor<Element, Config::kTransposedB> right(const Item& item) const {
    return {b, corner<Config::kTransposedB>(item, item.at.column)};
  }
  INLINE TileEpilogue<typename Config::Steps, Config::kColumns> begin_epilogue(const Item& item, int first_row) const {
    return {epilogue, (Config::kWritesPieces ? item.piece_at : item.at).moved(first_row, 0)};
  }
  template <class Visit> INLINE void for_each_item(Visit visit) const {
    order.template for_each<Config::kRows, Config::kColumns, Config::kClusterBlocks>(visit);
  }

 private:
  template <bool kTransposed> static INLINE Position corner(const Item& item, int vector) {
    const Position matrix{item.at.batch, item.at.head, 0, 0};
    return kTransposed ? matrix.moved(item.first_depth, vector) : matrix.moved(vector, item.first_depth);
  }
};

// For kernels that work on single elements of the result.
struct ElementOrder {
  i64 elements;
  Divisor columns, rows, heads;

  template <class Count> INLINE Position locate(Count number) const {
    FlatIndexOf<Count> index{number};
    const int column = index.take(columns), row = index.take(rows), head = index.take(heads);
    return {int(index.rest), head, row, column};
  }
};
