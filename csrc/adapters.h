// Adapters that are not merged: what each changes about a matrix, and which rows of a step are whose.
#pragma once

#include <vector>

#include "matrix.h"

namespace shardwise {

// b(a(x)), which is added to the outputs from `first` on. For a table, `a` is one too, with a short row for each of its.
struct LowRank {
  Matrix a, b;
  int first;
  int column = 0;  // of a(x), among those of its operation
};

// factors * matrix(x) + the terms + bias
struct MatrixChange {
  std::vector<LowRank> terms;
  const float *factors, *bias;  // by output, or null
};

using MatrixChanges = std::vector<MatrixChange>;   // by adapter, or none at all
using LowRanks = std::vector<std::vector<LowRank>>;  // by adapter: the terms of all of an operation's matrices

// The rows of a step that have an adapter, sorted by it, in tiles that have one each.
struct AdaptedRows {
  struct Tile {
    int adapter, first, count;  // its places in `rows`
  };
  std::vector<int> rows;
  std::vector<Tile> tiles;
};

}  // namespace shardwise
