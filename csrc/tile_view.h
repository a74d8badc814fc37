// Which part of a sequence's cache a tile of queries reads, and what each of its rows sees there.
#pragma once

#include <algorithm>
#include <climits>
#include <vector>

#include "kernels.h"
#include "spread.h"

namespace shardwise {

constexpr int kNoWindow = INT_MAX;

// What a layer lets a token see.
struct Window {
  int size = kNoWindow;
  bool is_aligned = false;  // it starts at a multiple of its size, rather than slides
  bool two_way = false;     // it has the rest of the token's image
  Span part{0, INT_MAX};    // the positions that are being read

  int first(int position) const { return is_aligned ? position / size * size : position + 1 - size; }
};

// Where a token is in its sequence, and what it may attend to in a layer without a window.
struct Sight {
  int slot, position;  // they differ only in a tree
  uint64_t path;       // if they do, a bit for the token's node and for each of its ancestors
  const Span* spans;   // of positions, ascending; the last ends with the token's own
  int span_count;
  int ahead = 0;  // the later tokens of its image

  int first_tree_slot() const { return slot - (63 - __builtin_clzll(path)); }
  uint64_t path_in(Window window) const { return path && first_tree_slot() < window.part.last ? path : 0; }

  template <class Body>
  void for_each_span(Window window, Body body) const {
    const int first = std::max(window.first(position), window.part.first);
    for (int i = 0; i < span_count; ++i) {
      const int last = spans[i].last + (window.two_way && i == span_count - 1) * ahead;
      const Span span{std::max(spans[i].first, first), std::min(last, window.part.last)};
      if (span.first < span.last) body(span);
    }
  }
};

// The tile points into it until the next `fill`.
class TileView {
 public:
  // `sights` has one for each of the tile's rows, and `blocks` is their sequence's.
  // In a part of the context, a row may have no spans, and the tile no blocks.
  void fill(AttentionTile& tile, const Sight* const* sights, const int* blocks, Window window) {
    find_runs(sights, tile.rows, window);
    list_blocks(tile, blocks);
    for (int row = 0; row < tile.rows; ++row) {
      const Sight& sight = *sights[row];
      if (row && sights[row] == sights[row - 1]) {
        tile.views[row] = tile.views[row - 1];
        continue;
      }
      std::vector<SeenSpan>& seen = seen_[row];
      seen.clear();
      sight.for_each_span(window, [&](Span span) {
        const int first = place_of(span.first);
        seen.push_back({first, first + span.last - span.first, span.first - sight.position});
      });
      tile.views[row] = {seen.data(), int(seen.size()), sight.path_in(window)};
      if (sight.path_in(window)) tile.tree = place_of(sight.first_tree_slot());
    }
  }

  // The same for only the slots that this rank keeps.
  void fill_kept(AttentionTile& tile, const Sight* const* sights, const int* blocks, Window window, Spread spread) {
    const bool has_slopes = std::any_of(tile.slopes, tile.slopes + tile.rows, [](float slope) { return slope != 0; });
    const auto repeats = [&](int row) { return row && sights[row] == sights[row - 1]; };
    runs_.clear();
    for (int row = 0; row < tile.rows; ++row) {
      seen_[row].clear();
      if (!repeats(row)) find_kept(*sights[row], window, spread, has_slopes, seen_[row]);
      for (const SeenSpan& span : seen_[row]) runs_.push_back({span.first, span.last});
    }
    join_runs();
    list_blocks(tile, blocks);
    for (int row = 0; row < tile.rows; ++row) {
      for (SeenSpan& span : seen_[row]) {
        const int first = place_of(span.first);
        span = {first, first + span.last - span.first, span.distance};
      }
      tile.views[row] = repeats(row) ? tile.views[row - 1] : RowView{seen_[row].data(), int(seen_[row].size()), 0};
    }
  }

  // In kept slots. Distances jump between blocks, so where they matter, a span ends with its block.
  static void find_kept(const Sight& sight, Window window, Spread spread, bool by_block, std::vector<SeenSpan>& seen) {
    const int tree = sight.path ? sight.first_tree_slot() : INT_MAX;
    sight.for_each_span(window, [&](Span span) {
      const int stop = spread.kept_before(std::min(span.last, tree));
      for (int first = spread.kept_before(span.first); first < stop; first = seen.back().last) {
        seen.push_back({first, by_block ? std::min(padded(first + 1), stop) : stop, spread.slot_of(first) - sight.position});
      }
      // A node's slot, and not its position, decides who keeps it.
      uint64_t path = sight.path;
      for (int position = tree; position < span.last; ++position, path &= path - 1) {
        const int slot = tree + __builtin_ctzll(path), kept = spread.kept_before(slot);
        if (position >= span.first && spread.keeps(slot)) seen.push_back({kept, kept + 1, position - sight.position});
      }
    });
  }

 private:
  void find_runs(const Sight* const* sights, int rows, Window window) {
    runs_.clear();
    for (int row = 0; row < rows; ++row) {
      if (row && sights[row] == sights[row - 1]) continue;
      sights[row]->for_each_span(window, [&](Span span) { runs_.push_back(span); });
      if (sights[row]->path_in(window)) runs_.push_back({sights[row]->first_tree_slot(), sights[row]->slot + 1});
    }
    join_runs();
  }

  void join_runs() {
    if (runs_.empty()) return;
    std::sort(runs_.begin(), runs_.end(), [](Span a, Span b) { return a.first < b.first; });
    size_t last = 0;
    for (const Span span : runs_) {
      if (span.first > runs_[last].last) runs_[++last] = span;
      else runs_[last].last = std::max(runs_[last].last, span.last);
    }
    runs_.resize(last + 1);
  }

  void list_blocks(AttentionTile& tile, const int* blocks) {
    blocks_.clear();
    places_.clear();
    int listed = 0;  // two runs may meet in a block
    for (const auto [first, last] : runs_) {
      blocks_.insert(blocks_.end(), blocks + std::max(listed, first / kPanel), blocks + panels_in(last));
      listed = panels_in(last);
      const int skipped = (listed - int(blocks_.size())) * kPanel;
      places_.push_back({first - skipped, last - skipped});
    }
    tile.blocks = blocks_.data(), tile.block_count = int(blocks_.size());
    tile.runs = places_.data(), tile.run_count = int(places_.size());
    tile.tree = 0;
  }

  int place_of(int slot) const {
    size_t run = 0;
    while (runs_[run].last <= slot) ++run;
    return places_[run].first + slot - runs_[run].first;
  }

  std::vector<Span> runs_, places_;  // the same tokens, counted in the sequence and in `blocks_`
  std::vector<int> blocks_;
  std::vector<SeenSpan> seen_[kMaxAttentionRows];
};

}  // namespace shardwise
