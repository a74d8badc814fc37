// What latent attention and its indexer share: their settings, their working memory, and listing what a token sees.
#pragma once

#include "program.h"

namespace shardwise {

// Where each head's columns start in a row.
struct HeadColumns {
  int first, step;
};

struct LatentAttention {
  std::vector<CachedVectors> cache;  // the latents, then the rotated keys; or an indexer's keys
  int table;                         // which of a chunk's
  int rank;                          // among those that split the cache by position
  int heads;                         // that attend on this rank
  float scale;
  bool interleaved;
};

// The slots of this rank's cache that a token sees, in the order of their positions.
class SeenSlots {
 public:
  int count(const Sight& sight, Spread spread) {
    runs_.clear();
    TileView::find_kept(sight, Window{}, spread, false, runs_);
    int total = 0;
    for (const SeenSpan& run : runs_) total += run.last - run.first;
    return total;
  }

  const int* list(const Sight& sight, const int* blocks, Spread spread) {
    slots_.resize(count(sight, spread));
    int* next = slots_.data();
    for (const SeenSpan& run : runs_) {
      for (int kept = run.first; kept < run.last;) {
        const int stop = std::min(padded(kept + 1), run.last), shift = (blocks[kept / kPanel] - kept / kPanel) * kPanel;
        while (kept < stop) *next++ = shift + kept++;
      }
    }
    return slots_.data();
  }

 private:
  std::vector<SeenSpan> runs_;
  std::vector<int> slots_;
};

// A member's LatentPart, with the memory that it points into.
class PartReader {
 public:
  // Each row has its columns for each of the kinds, with no padding. `slots` are those of the whole context.
  template <class RowAt>
  void begin(const LatentAttention& attention, int rows, RowAt row_at, const int* slots, int length) {
    part_ = {attention.cache.data(), int(attention.cache.size()), slots, 0, 0, rows, nullptr, nullptr, nullptr};
    slots_ = slots, length_ = length;
    const size_t stride = padded(rows), floats = depth_of(part_) * stride;
    queries_.reserve(floats), keys_.reserve(kPartTokens * key_stride(part_)), scores_.reserve(kPartTokens * stride);
    part_.queries = queries_.data(), part_.keys = keys_.data(), part_.scores = scores_.data();
    std::fill_n(queries_.data(), floats, 0.f);
    for (int row = 0; row < rows; ++row) {
      const float* query = row_at(row);
      float* column = queries_.data() + row;
      for (const CachedVectors& kind : attention.cache) {
        for (int d = 0; d < kind.width; ++d) column[d * stride] = *query++ * attention.scale;
        column += padded(kind.width) * stride;
      }
    }
  }

  const LatentPart& part(int index) {
    const int first = index * kPartTokens;
    part_.slots = slots_ + first;
    part_.count = std::min(length_ - first, kPartTokens);
    part_.upcoming = std::min(length_ - first - part_.count, kPartTokens);
    return part_;
  }

 private:
  LatentPart part_;
  const int* slots_;
  int length_;
  Scratch queries_, keys_, scores_;
};

constexpr int parts_in(int tokens) { return (tokens + kPartTokens - 1) / kPartTokens; }

// A selection's row has slots, as integers in the order of their positions, and then kUnselected.
constexpr int kUnselected = -1;
inline int* selected_slots(Rows selection, int row) { return reinterpret_cast<int*>(selection[row]); }

// Consecutive query rows, counted token by token. Each sees the first of the slots that the last one sees.
struct LatentTile {
  int first, rows, parts;
};

// Of all the layers, which run one at a time.
struct LatentScratch {
  struct alignas(128) Member {
    SeenSlots seen;
    PartReader reader;
    std::vector<int> lengths;  // by token
    std::vector<LatentTile> short_tiles, long_tiles;
    std::vector<std::pair<int, int>> parts;  // each of a tile or of a token, and which of its parts
    std::vector<int> order;
    std::vector<float> scores;
    Scratch packed, products, sums;
  };
  struct Softmax {
    float peak, mass;
  };

  explicit LatentScratch(int size) : members(size) {}

  std::vector<Member> members;
  std::vector<Softmax> softmaxes;  // by query row, of its parts so far
  Scratch shared_sums;             // of the parts of one round
  alignas(128) std::atomic<int> next_tile{0};
};

}  // namespace shardwise
