// Attention: rotating queries and keys, filling the cache, and dealing tiles of queries to the threads.
#include <cmath>

#include "program.h"

namespace shardwise {
namespace {

// A context is read in parts of this many positions for each rank that keeps some. Their results are added up in
// order, so a token's bits are the same whether one member reads them all or each has its own.
constexpr int kContextPart = 256;

// Query rows of one chunk that read the same KV head.
struct TileRows {
  int tokens[kMaxAttentionRows], heads[kMaxAttentionRows];
  const Sight* sights[kMaxAttentionRows];
  const int* blocks;
};

// For each row and part: the row's result if that were its whole context, and the log of its sum of exp(score).
struct PartResults {
  float* data;
  Span parts;
  int dim;

  size_t floats_for(size_t rows) const { return rows * (parts.last - parts.first) * (padded(dim) + kPanel); }
  float* values(int row, int part) const { return data + floats_for(row) + (part - parts.first) * (padded(dim) + kPanel); }
  float& log_mass(int row, int part) const { return values(row, part)[padded(dim)]; }
};

}  // namespace

CacheHead Attention::head(int index) const {
  const size_t half = scales_offset(dim, dtype) + (is_quantized(dtype) ? kPanel * sizeof(float) : 0);
  char* keys = cache + 2 * half * index;
  return {keys, keys + half, block_bytes, dim, dtype};
}

void Program::angles(Rotary rotary, Rows out) {
  for_each_row(out, {}, [=](int row) {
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

// One member's work in one layer of a step.
class Program::AttentionStep {
 public:
  // With `log_masses`, the cache is spread over the ranks.
  AttentionStep(Program& program, int member, Rows qkv, const Attention& attention, Spread spread,
                const std::optional<Rows>& log_masses, Rows out)
      : program_(program), own_(program.scratch_[member]), member_(member), qkv_(qkv), out_(out),
        attention_(attention), spread_(spread), log_masses_(log_masses), part_length_(kContextPart * spread.ranks) {
    tile_.scale = attention.scale;
    tile_.soft_cap = attention.soft_cap;
    for (const Chunk& chunk : program.chunks_) work_ += int64_t(rows_of(chunk)) * length_of(chunk);
  }

  // Members share the heads of all the tokens, since a step may have only one token.
  void rotate_and_store(Rows angles) {
    const int tokens = program_.count(qkv_), heads = attention_.heads();
    const int kv_heads = attention_.stores ? attention_.kv_heads() : 0;
    const Span queries = program_.share(tokens * heads, member_), keys = program_.share(tokens * kv_heads, member_);
    for (int i = queries.first; i < queries.last; ++i) rotate_query(angles, i / heads, i % heads);
    for (int i = keys.first; i < keys.last; ++i) store(angles, i / kv_heads, i % kv_heads);
    if (!log_masses_) return;
    const auto [first, last] = program_.share(tokens, member_);
    std::fill((*log_masses_)[first], (*log_masses_)[last], 0.f);
  }

  void reserve_shared() {
    size_t floats = 0, rows = 0;
    for (const Chunk& chunk : program_.chunks_) {
      if (!is_split(chunk)) continue;
      floats += PartResults{nullptr, parts_of(chunk), attention_.dim}.floats_for(rows_of(chunk));
      rows += rows_of(chunk);
    }
    program_.part_results_.reserve(floats);
    if (program_.parts_done_.size() < rows) program_.parts_done_.resize(rows);
  }

  // Tiles, or parts of them, go to the members in turn, so that each gets early (cheap) and late (dear) ones alike.
  void attend() {
    int64_t all_rows = 0;
    for (const Chunk& chunk : program_.chunks_) {
      const Span parts = is_split(chunk) ? parts_of(chunk) : Span{0, 1};
      all_rows += int64_t(rows_of(chunk)) * (parts.last - parts.first);
    }
    most_rows_ = int(std::clamp<int64_t>(all_rows / program_.team_.size(), 1, program_.kernels_.attention_rows));
    float* shared = program_.part_results_.data();
    int first_token = 0, split_rows = 0;
    for (const Chunk& chunk : program_.chunks_) {
      if (is_split(chunk)) {
        const PartResults results{shared, parts_of(chunk), attention_.dim};
        for (int part = results.parts.first; part < results.parts.last; ++part) {
          for_own_tiles(chunk, first_token, [&](int row) {
            attend_shared({shared + results.floats_for(row), results.parts, results.dim}, part, split_rows + row);
          });
        }
        shared += results.floats_for(rows_of(chunk)), split_rows += rows_of(chunk);
      } else {
        for_own_tiles(chunk, first_token, [&](int) { attend_whole(); });
      }
      first_token += tokens_of(chunk);
    }
  }

 private:
  int tokens_of(const Chunk& chunk) const { return qkv_.outputs_only ? chunk.outputs : int(chunk.tokens.size()); }
  int rows_of(const Chunk& chunk) const { return tokens_of(chunk) * attention_.heads(); }
  Span positions_of(const Chunk& chunk) const {
    return {std::max(attention_.window.first(chunk.start), 0), chunk.start + int(chunk.tokens.size())};
  }
  int length_of(const Chunk& chunk) const { return positions_of(chunk).last - positions_of(chunk).first; }
  Span parts_of(Span positions) const { return {positions.first / part_length_, (positions.last - 1) / part_length_ + 1}; }
  Span parts_of(const Chunk& chunk) const { return parts_of(positions_of(chunk)); }

  // Whether one of its tiles is over half of a member's share, and would keep the others waiting.
  bool is_split(const Chunk& chunk) const {
    const int members = program_.team_.size();
    if (members == 1 || rows_of(chunk) == 0 || parts_of(chunk).last - parts_of(chunk).first == 1) return false;
    const int tile_rows = std::clamp(rows_of(chunk) / attention_.kv_heads(), 1, program_.kernels_.attention_rows);
    return int64_t(2) * members * tile_rows * length_of(chunk) > work_;
  }

  const Token& token_at(int row) const { return program_.tokens_[program_.token_in(qkv_, row)]; }

  float* rotated(Rows angles, int row, int head, const std::optional<Norm>& norm) {
    float* values = qkv_[row] + head * attention_.dim;
    const float* cosines = angles[program_.token_in(qkv_, row)];
    if (norm) program_.kernels_.normalize(*norm, values, values, attention_.dim);
    program_.kernels_.rotate(values, cosines, cosines + angles.width / 2, angles.width / 2, attention_.interleaved);
    return values;
  }

  void rotate_query(Rows angles, int row, int head) {
    float* query = rotated(angles, row, head, attention_.query_norm);
    if (const auto& scaling = attention_.query_scaling) {
      const float periods = float((token_at(row).sight.position + scaling->offset) / scaling->period);
      const float factor = 1 + scaling->factor * std::log1p(periods);
      std::for_each_n(query, attention_.dim, [factor](float& value) { value *= factor; });
    }
  }

  void store(Rows angles, int row, int head) {
    const Token& token = token_at(row);
    if (!spread_.keeps(token.sight.slot)) return;
    float* key = rotated(angles, row, attention_.heads() + head, attention_.key_norm);
    float* value = key + attention_.kv_heads() * attention_.dim;
    if (attention_.value_norm) program_.kernels_.normalize(*attention_.value_norm, value, value, attention_.dim);
    const int block = token.chunk->tables[attention_.table][token.sight.slot / program_.block_tokens()];
    program_.kernels_.store(attention_.head(head), block, token.sight.slot % kPanel, key, value);
  }

  // Sets up each of them, and calls `body` with its first row among the chunk's.
  template <class Body>
  void for_own_tiles(const Chunk& chunk, int first_token, Body body) {
    const int tokens = tokens_of(chunk);
    for (int kv_head = 0; tokens && kv_head < attention_.kv_heads(); ++kv_head) {
      const int first_head = attention_.group_starts[kv_head];
      const int group = attention_.group_starts[kv_head + 1] - first_head, rows = tokens * group;
      // Equal tiles: a short last one would go to the same member for every head.
      const int tiles = (rows + most_rows_ - 1) / most_rows_, tile_rows = tiles ? (rows + tiles - 1) / tiles : 0;
      for (int first = 0; first < rows; first += tile_rows) {
        if (program_.team_.turn(turn_++) != member_) continue;
        tile_.cache = attention_.head(kv_head);
        tile_.rows = std::min(tile_rows, rows - first);
        rows_.blocks = chunk.tables[attention_.table].data();
        for (int i = 0; i < tile_.rows; ++i) {
          const int token = first_token + (first + i) / group, head = first_head + (first + i) % group;
          rows_.tokens[i] = token, rows_.heads[i] = head, rows_.sights[i] = &token_at(token).sight;
          tile_.queries[i] = qkv_[token] + head * attention_.dim;
          tile_.slopes[i] = attention_.slopes[head];
        }
        body(tokens * first_head + first);
      }
    }
  }

  float* output(int row) const { return out_[rows_.tokens[row]] + rows_.heads[row] * attention_.dim; }

  void attend_whole() {
    Span positions{INT_MAX, 0};
    for (int i = 0; i < tile_.rows; ++i) {
      const Sight& sight = *rows_.sights[i];
      positions.first = std::min(positions.first, std::max(attention_.window.first(sight.position), 0));
      positions.last = std::max(positions.last, sight.position + sight.ahead + 1);
    }
    PartResults results{nullptr, parts_of(positions), attention_.dim};
    if (results.parts.last - results.parts.first == 1 && !log_masses_ && attention_.sinks.empty()) {
      for (int i = 0; i < tile_.rows; ++i) tile_.outputs[i] = output(i);  // adding up one part would change no bit
      return read(attention_.window, nullptr);
    }
    own_.part_results.reserve(results.floats_for(tile_.rows));
    results.data = own_.part_results.data();
    for (int part = results.parts.first; part < results.parts.last; ++part) attend_part(results, part);
    add_up(results);
  }

  // The member that finishes a tile's last part adds them up, which needs no barrier.
  void attend_shared(const PartResults& results, int part, int tally) {
    attend_part(results, part);
    std::atomic<int>& done = program_.parts_done_[tally].count;
    if (done.fetch_add(1, std::memory_order_acq_rel) + 1 < results.parts.last - results.parts.first) return;
    done.store(0, std::memory_order_relaxed);
    add_up(results);
  }

  void attend_part(const PartResults& results, int part) {
    Window window = attention_.window;
    window.part = {part * part_length_, (part + 1) * part_length_};
    float found[kMaxAttentionRows];
    for (int i = 0; i < tile_.rows; ++i) tile_.outputs[i] = results.values(i, part);
    read(window, found);
    for (int i = 0; i < tile_.rows; ++i) results.log_mass(i, part) = tile_.views[i].span_count ? found[i] : -INFINITY;
  }

  void read(Window window, float* log_masses) {
    if (log_masses_) own_.view.fill_kept(tile_, rows_.sights, rows_.blocks, window, spread_);
    else own_.view.fill(tile_, rows_.sights, rows_.blocks, window);
    own_.scores.reserve(size_t(tile_.rows) * tile_.block_count * kPanel);
    tile_.scores = own_.scores.data(), tile_.log_masses = log_masses;
    if (tile_.block_count) program_.kernels_.attend(tile_);
  }

  // A sink is one more part, with no values. In a spread cache, `weigh_kept` adds it.
  void add_up(const PartResults& results) {
    const auto [first, last] = results.parts;
    for (int i = 0; i < tile_.rows; ++i) {
      const float sink = log_masses_ || attention_.sinks.empty() ? -INFINITY : attention_.sinks[rows_.heads[i]];
      float peak = sink;
      for (int part = first; part < last; ++part) peak = std::max(peak, results.log_mass(i, part));
      // As in the kernels, a tiny weight becomes 0 and not a slow subnormal.
      const auto mass_of = [&](float log_mass) {
        return log_mass == -INFINITY || log_mass - peak < -70 ? 0.f : std::exp(log_mass - peak);
      };
      float total = mass_of(sink);
      for (int part = first; part < last; ++part) total += results.log_mass(i, part) = mass_of(results.log_mass(i, part));
      std::fill_n(output(i), results.dim, 0.f);
      for (int part = first; part < last; ++part) {
        const float mass = results.log_mass(i, part);  // no longer its log
        if (mass != 0) program_.kernels_.blend(output(i), 1, results.values(i, part), mass / total, results.dim);
      }
      if (!log_masses_) continue;
      (*log_masses_)[rows_.tokens[i]][spread_.rank * attention_.heads() + rows_.heads[i]] = peak + std::log(total);
    }
  }

  Program& program_;
  MemberScratch& own_;
  const int member_;
  const Rows qkv_, out_;
  const Attention& attention_;
  const Spread spread_;
  const std::optional<Rows> log_masses_;
  const int part_length_;
  int64_t work_ = 0;  // of the whole team, in rows times positions
  int most_rows_ = 1;
  size_t turn_ = 0;
  AttentionTile tile_;
  TileRows rows_;
};

void Program::add_cache(const CacheHead& first_head, int table, int window) {
  const auto is_same = [&](const CacheHead& cache) { return cache.keys == first_head.keys; };
  if (std::none_of(caches_.begin(), caches_.end(), is_same)) caches_.push_back(first_head);
  widest_windows_.resize(std::max(widest_windows_.size(), size_t(table) + 1));
  widest_windows_[table] = std::max(widest_windows_[table], window);
}

void Program::add_cache(const Attention& attention) {
  add_cache(attention.head(0), attention.table, attention.window.size);
}

void Program::add_attention(Rows qkv, Rows angles, Attention attention, Spread spread, std::optional<Rows> log_masses,
                            Rows out) {
  add_cache(attention);
  operations_.push_back([=](int member) {
    AttentionStep step(*this, member, qkv, attention, spread, log_masses, out);
    step.rotate_and_store(angles);
    if (member == team_.size() - 1) step.reserve_shared();
    team_.barrier(member, &scratch_[member].lookahead);
    step.attend();
  });
}

void Program::attend(Rows qkv, Rows angles, Attention attention, Rows out) {
  add_attention(qkv, angles, std::move(attention), {}, std::nullopt, out);
}

void Program::attend_kept(Rows qkv, Rows angles, Attention attention, int rank, Rows log_masses, Rows out) {
  add_attention(qkv, angles, std::move(attention), {rank, spread_}, log_masses, out);
}

void Program::weigh_kept(Rows log_masses, int rank, std::vector<float> sinks, Rows mixed) {
  const int heads = log_masses.width / spread_, dim = mixed.width / std::max(heads, 1);
  for_each_row(mixed, {log_masses}, [=](int row) {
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
