// Beginning a step. It checks everything that indexes memory, since the operations themselves cannot fail.
// No check depends on the rank, so none is left waiting for one that has refused a step.
#include <cstring>
#include <stdexcept>

#include "program.h"

namespace shardwise {
namespace {

constexpr int kMaxTreeNodes = 64;  // the bits of a path

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

bool ascend_to(const Sight& sight) {
  int reached = 0;
  for (int i = 0; i < sight.span_count; ++i) {
    if (sight.spans[i].first < reached || sight.spans[i].last < sight.spans[i].first) return false;
    reached = sight.spans[i].last;
  }
  return reached == sight.position + 1 && sight.spans[sight.span_count - 1].first < reached;
}

}  // namespace

void Program::check_blocks(const Chunk& chunk) const {
  const auto is_held = [&](int block) { return block >= 0 && block < cache_blocks_; };
  const auto is_known = [&](int block) { return block == kFreed || is_held(block); };
  const size_t end = size_t(chunk.start) + chunk.tokens.size();
  require(chunk.tables.size() >= widest_windows_.size(), "a chunk lacks a block table");
  require(chunk.start >= 0 && chunk.outputs <= int(chunk.tokens.size()), "a chunk does not fit its cache blocks");
  for (const std::vector<int>& table : chunk.tables) {
    require(table.size() * block_tokens() >= end && std::all_of(table.begin(), table.end(), is_known),
            "a chunk does not fit its cache blocks");
    for (size_t slot = chunk.start; slot < end; ++slot) {
      require(table[slot / block_tokens()] != kFreed, "a chunk writes to a freed cache block");
    }
  }
  for (const auto& [source, target] : chunk.copies) {
    require(is_held(source) && is_held(target), "a chunk copies outside the cache blocks");
  }
}

void Program::add_tokens(const Chunk& chunk) {
  const int length = int(chunk.tokens.size()), nodes = int(chunk.parents.size());
  check_blocks(chunk);
  require(nodes <= std::min(length, kMaxTreeNodes), "a chunk's tree has too many nodes");
  for (const auto& [first, stop] : chunk.images) {
    require(stop <= chunk.start + length - nodes, "an image does not end within its chunk");
  }
  uint64_t paths[kMaxTreeNodes];
  for (int index = 0; index < length; ++index) {
    const int slot = chunk.start + index, node = index - (length - nodes);
    Sight sight{slot, slot, 0, nullptr, 0};
    if (node >= 0) {
      const int parent = chunk.parents[node];
      require(parent >= -1 && parent < node, "a node of a chunk's tree does not come after its parent");
      paths[node] = (parent < 0 ? 0 : paths[parent]) | uint64_t(1) << node;
      sight.position = slot - node + __builtin_popcountll(paths[node]) - 1;
      if (sight.position != slot) sight.path = paths[node];
    }
    if (index >= length - chunk.outputs) output_rows_.push_back(int(tokens_.size()));
    for (const auto& [first, stop] : chunk.images) {
      if (first <= slot && slot < stop) sight.ahead = stop - slot - 1;
    }
    const int shifted = sight.position + chunk.shift;
    const bool is_given = index < int(chunk.coordinates.size());
    const auto coordinates = is_given ? chunk.coordinates[index] : std::array{shifted, shifted, shifted};
    tokens_.push_back({chunk.tokens[index], &chunk, sight, coordinates});
  }
}

void Program::deal_spans() {
  if (spans_.empty()) {
    for (const Token& token : tokens_) spans_.push_back({0, token.sight.position + 1});
  }
  const Span* next = spans_.data();
  for (Token& token : tokens_) {
    token.sight.spans = next;
    token.sight.span_count = int(spans_.size() / tokens_.size());
    require(spans_.size() % tokens_.size() == 0 && ascend_to(token.sight), "a token's spans do not ascend to itself");
    next += token.sight.span_count;
  }
}

void Program::check_reads(const Chunk& chunk, const Token* tokens) const {
  for (size_t group = 0; group < widest_windows_.size(); ++group) {
    const std::vector<int>& table = chunk.tables[group];
    const auto has_freed = [&](int first, int last) {
      return std::find(table.begin() + first, table.begin() + last, kFreed) != table.begin() + last;
    };
    if (!widest_windows_[group] || !has_freed(0, int(table.size()))) continue;
    for (size_t index = 0; index < chunk.tokens.size(); ++index) {
      tokens[index].sight.for_each_span({widest_windows_[group]}, [&](Span span) {
        require(!has_freed(span.first / block_tokens(), (span.last - 1) / block_tokens() + 1),
                "a token attends to a freed cache block");
      });
    }
  }
}

void Program::copy_block(int from, int to) {
  for (const CacheHead& cache : caches_) {
    std::memmove(cache.keys + to * cache.block_bytes, cache.keys + from * cache.block_bytes, cache.block_bytes);
  }
}

void Program::begin_step(std::vector<Chunk> chunks, std::vector<Span> spans) {
  chunks_ = std::move(chunks);
  spans_ = std::move(spans);
  tokens_.clear();
  output_rows_.clear();
  for (const Chunk& chunk : chunks_) add_tokens(chunk);
  require(int(tokens_.size()) <= max_tokens_ && int(output_rows_.size()) <= max_outputs_,
          "the step is larger than the program's buffers");
  place_segments();
  sort_adapted_rows();
  deal_spans();
  const Token* tokens = tokens_.data();
  for (const Chunk& chunk : chunks_) {
    check_reads(chunk, tokens);
    tokens += chunk.tokens.size();
  }
  for (const Chunk& chunk : chunks_) {
    for (const auto& [source, target] : chunk.copies) copy_block(source, target);
  }
}

}  // namespace shardwise
