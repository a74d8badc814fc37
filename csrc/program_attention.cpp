// Attention: rotating queries and keys, filling the cache, and dealing tiles of queries to the threads.
#include <cmath>

#include "program.h"

namespace shardwise {
namespace {

struct TileRows {
  int tokens[kMaxAttentionRows], heads[kMaxAttentionRows];
  const Sight* sights[kMaxAttentionRows];
  float sinks[kMaxAttentionRows];
};

}  // namespace

CacheHead Attention::head(int index) const {
  const size_t half = scales_offset(dim, dtype) + (is_quantized(dtype) ? kPanel * sizeof(float) : 0);
  char* keys = cache + 2 * half * index;
  return {keys, keys + half, block_bytes, dim, dtype};
}

void Program::angles(Rotary rotary, Rows out) {
  for_each_row(out, [=](int row) {
    const Token& token = tokens_[row];
    const bool is_long = !rotary.long_frequencies.empty() && token.chunk->length > rotary.short_length;
    const std::vector<float>& frequencies = is_long ? rotary.long_frequencies : rotary.frequencies;
    for (size_t i = 0; i < frequencies.size(); ++i) {
      const int position = rotary.axes.empty() ? token.sight.position : token.coordinates[rotary.axes[i]];
      const float angle = float(position) * frequencies[i];  // fp32, as in transformers
      out[row][i] = std::cos(angle) * rotary.scale;
      out[row][frequencies.size() + i] = std::sin(angle) * rotary.scale;
    }
  });
}

void Program::rotate_and_store(int row, Rows qkv, Rows angles, const Attention& attention, bool is_kept) {
  const int dim = attention.dim, heads = attention.heads(), kv_heads = is_kept ? attention.kv_heads() : 0;
  const int pairs = angles.width / 2, place = token_in(qkv, row);
  const Token& token = tokens_[place];
  for (int head = 0; head < heads + kv_heads; ++head) {
    float* values = qkv[row] + head * dim;
    const auto& norm = head < heads ? attention.query_norm : attention.key_norm;
    if (norm) kernels_.normalize(*norm, values, values, dim);
    kernels_.rotate(values, angles[place], angles[place] + pairs, pairs, attention.interleaved);
  }
  if (const auto& scaling = attention.query_scaling) {
    const float periods = float((token.sight.position + scaling->offset) / scaling->period);
    const float factor = 1 + scaling->factor * std::log1p(periods);
    std::for_each_n(qkv[row], heads * dim, [factor](float& value) { value *= factor; });
  }
  const int block = token.chunk->tables[attention.table][token.sight.slot / block_tokens()];
  for (int head = 0; head < kv_heads; ++head) {
    float *key = qkv[row] + (heads + head) * dim, *value = key + kv_heads * dim;
    if (attention.value_norm) kernels_.normalize(*attention.value_norm, value, value, dim);
    kernels_.store(attention.head(head), block, token.sight.slot % kPanel, key, value);
  }
}

// Tiles go to the members in turn, so that each gets early (cheap) and late (dear) positions alike.
// `body` takes a tile that lacks its view, the rows that it has, and their sequence's blocks.
template <class Body>
void Program::for_each_tile(int member, Rows qkv, const Attention& attention, Rows out, Body body) {
  const int all_rows = count(qkv) * attention.heads();
  const int most_rows = std::clamp(all_rows / team_.size(), 1, kernels_.attention_rows);
  TileRows own;
  AttentionTile tile;
  tile.scale = attention.scale;
  tile.soft_cap = attention.soft_cap;
  int turn = 0, first_token = 0;
  for (const Chunk& chunk : chunks_) {
    const int tokens = qkv.outputs_only ? chunk.outputs : int(chunk.tokens.size());
    for (int kv_head = 0; kv_head < attention.kv_heads(); ++kv_head) {
      tile.cache = attention.head(kv_head);
      const int first_head = attention.group_starts[kv_head];
      const int group = attention.group_starts[kv_head + 1] - first_head, rows = tokens * group;
      // Equal tiles: a short last one would go to the same member for every head.
      const int tiles = rows / most_rows + (rows % most_rows > 0), tile_rows = tiles ? (rows + tiles - 1) / tiles : 0;
      for (int first = 0; first < rows; first += tile_rows) {
        if (team_.turn(turn++) != member) continue;
        tile.rows = std::min(tile_rows, rows - first);
        for (int i = 0; i < tile.rows; ++i) {
          const int token = (first + i) / group, head = first_head + (first + i) % group;
          tile.queries[i] = qkv[first_token + token] + head * attention.dim;
          tile.outputs[i] = out[first_token + token] + head * attention.dim;
          own.tokens[i] = first_token + token, own.heads[i] = head;
          own.sights[i] = &tokens_[token_in(qkv, first_token + token)].sight;
          if (!attention.sinks.empty()) own.sinks[i] = attention.sinks[head];
          tile.slopes[i] = attention.slopes[head];
        }
        body(tile, own, chunk.tables[attention.table].data());
      }
    }
    first_token += tokens;
  }
}

void Program::attend_tile(int member, AttentionTile& tile) {
  Scratch& scores = scratch_[member].scores;
  scores.reserve(size_t(tile.rows) * tile.block_count * kPanel);
  tile.scores = scores.data();
  kernels_.attend(tile);
}

void Program::add_cache(const CacheHead& first_head, int table, int window) {
  const auto is_same = [&](const CacheHead& cache) { return cache.keys == first_head.keys; };
  if (std::none_of(caches_.begin(), caches_.end(), is_same)) caches_.push_back(first_head);
  widest_windows_.resize(std::max(widest_windows_.size(), size_t(table) + 1));
  widest_windows_[table] = std::max(widest_windows_[table], window);
}

void Program::add_cache(const Attention& attention) {
  add_cache(attention.head(0), attention.table, attention.window.size);
}

void Program::attend(Rows qkv, Rows angles, Attention attention, Rows out) {
  add_cache(attention);
  for_each_row(qkv, [=](int row) { rotate_and_store(row, qkv, angles, attention, attention.stores); });
  operations_.push_back([=](int member) {
    for_each_tile(member, qkv, attention, out, [&](AttentionTile& tile, const TileRows& rows, const int* blocks) {
      scratch_[member].view.fill(tile, rows.sights, blocks, attention.window);
      if (!attention.sinks.empty()) tile.sinks = rows.sinks;
      attend_tile(member, tile);
    });
  });
}

void Program::attend_kept(Rows qkv, Rows angles, Attention attention, int rank, Rows log_masses, Rows out) {
  add_cache(attention);
  const Spread spread{rank, spread_};
  for_each_row(qkv, [=](int row) {
    rotate_and_store(row, qkv, angles, attention, attention.stores && spread.keeps(tokens_[row].sight.slot));
    std::fill(log_masses[row], log_masses[row + 1], 0.f);
  });
  operations_.push_back([=](int member) {
    float found[kMaxAttentionRows];
    for_each_tile(member, qkv, attention, out, [&](AttentionTile& tile, const TileRows& rows, const int* blocks) {
      scratch_[member].view.fill_kept(tile, rows.sights, blocks, attention.window, spread);
      tile.log_masses = found;
      if (tile.block_count) attend_tile(member, tile);
      for (int i = 0; i < tile.rows; ++i) {
        const bool sees_any = tile.views[i].span_count > 0;
        if (!sees_any) std::fill_n(tile.outputs[i], attention.dim, 0.f);
        log_masses[rows.tokens[i]][rank * attention.heads() + rows.heads[i]] = sees_any ? found[i] : -INFINITY;
      }
    });
  });
}

void Program::weigh_kept(Rows log_masses, int rank, std::vector<float> sinks, Rows mixed) {
  const int heads = log_masses.width / spread_, dim = mixed.width / std::max(heads, 1);
  for_each_row(mixed, [=](int row) {
    for (int head = 0; head < heads; ++head) {
      const auto log_mass = [&](int of_rank) { return log_masses[row][of_rank * heads + head]; };
      float peak = -INFINITY, total = 0;
      for (int each = 0; each < spread_; ++each) peak = std::max(peak, log_mass(each));
      if (!sinks.empty()) total = std::exp(sinks[head] - peak);
      for (int each = 0; each < spread_; ++each) total += std::exp(log_mass(each) - peak);
      const float weight = std::exp(log_mass(rank) - peak) / total;
      std::for_each_n(mixed[row] + head * dim, dim, [weight](float& value) { value *= weight; });
    }
  });
}

}  // namespace shardwise
