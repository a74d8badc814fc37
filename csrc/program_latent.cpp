// Latent attention: products with each head's own matrix, filling the cache, and dealing the contexts to the threads.
#include <cmath>

#include "latent.h"

namespace shardwise {
namespace {

constexpr int kLatentRows = 48;     // in a tile, so that its queries, keys and results fit in L2
constexpr int kPartsInRound = 8;    // for each member
constexpr int kProjectedRows = 96;  // at a time

size_t sums_floats(const LatentAttention& attention) { return kLatentRows * (2 + padded(attention.cache[0].width)); }

PartSums sums_at(float* floats) { return {floats, floats + kLatentRows, floats + 2 * kLatentRows}; }

bool sees_all_before(const Sight& sight) { return !sight.path && sight.span_count == 1 && sight.spans[0].first == 0; }

}  // namespace

LatentScratch& Program::latent_scratch() {
  if (!latent_) latent_ = std::make_shared<LatentScratch>(team_.size());
  return *latent_;
}

void Program::add_cache(const LatentAttention& attention) {
  for (const CachedVectors& each : attention.cache) {
    add_cache({each.items, nullptr, block_bytes(each), each.width, each.dtype}, attention.table, kNoWindow);
  }
}

void Program::store_if_kept(int row, const LatentAttention& attention, int kind, const float* vector) {
  const Token& token = tokens_[row];
  if (!Spread{attention.rank, spread_}.keeps(token.sight.slot)) return;
  const int block = token.chunk->tables[attention.table][token.sight.slot / block_tokens()];
  kernels_.store_vector(attention.cache[kind], block * kPanel + token.sight.slot % kPanel, vector);
}

// Members share the panels of all the heads. A panel in which two heads meet is multiplied for both.
void Program::project_heads(Rows x, HeadColumns from, Matrix matrix, int heads, HeadColumns to, Rows out) {
  if (heads == 0) return;
  const int outputs = matrix.outputs / heads, most_width = padded(outputs) + kPanel;
  for (auto& own : latent_scratch().members) {
    own.packed.reserve(kProjectedRows * packed_floats(matrix));
    own.products.reserve(size_t(kProjectedRows) * most_width);
  }
  matrices_.push_back(matrix);
  operations_.push_back([=, next = matrices_.size()](int member) {
    const auto [begin, end] = share(panels_in(matrix.outputs), member);
    float *packed = latent_->members[member].packed.data(), *products = latent_->members[member].products.data();
    const int stop = std::min(end * kPanel, matrix.outputs);
    for (int first = begin * kPanel, last; first < stop; first = last) {
      const int head = first / outputs;
      last = std::min((head + 1) * outputs, stop);
      for (int done = 0; done < count(x); done += kProjectedRows) {
        const int rows = std::min(kProjectedRows, count(x) - done);
        const float* sources[kProjectedRows];
        for (int i = 0; i < rows; ++i) sources[i] = x[done + i] + from.first + head * from.step;
        pack_tiles(sources, rows, matrix, {0, rows}, packed);
        kernels_.multiply(packed, rows, matrix, first / kPanel, panels_in(last), products, most_width);
        for (int i = 0; i < rows; ++i) {
          float* target = out[done + i] + to.first + head * to.step + first % outputs;
          std::copy_n(products + i * most_width + first % kPanel, last - first, target);
        }
      }
    }
    scratch_[member].lookahead = first_reads(matrices_[next % matrices_.size()], member);
  });
}

void Program::store_latent(Rows queries, Rows latent, Rows key, Rows angles, LatentAttention attention, int first_head,
                           int heads, Rows absorbed) {
  add_cache(attention);
  const int pairs = angles.width / 2, dim = latent.width + key.width;
  for_each_row(latent, {queries, key, angles, absorbed}, [=](int row) {
    const auto rotate = [&](float* x) {
      kernels_.rotate(x, angles[row], angles[row] + pairs, pairs, attention.interleaved);
    };
    rotate(key[row]);
    store_if_kept(row, attention, 0, latent[row]);
    store_if_kept(row, attention, 1, key[row]);
    float* own = absorbed[row] + first_head * dim;
    std::fill(absorbed[row], own, 0.f);
    for (int head = 1; head <= heads; ++head) {
      float* rotated = own + head * dim - key.width;
      std::copy_n(queries[row] + head * (queries.width / heads) - key.width, key.width, rotated);
      rotate(rotated);
    }
    std::fill(own + heads * dim, absorbed[row + 1], 0.f);
  });
}

// Every member makes the same lists. A tile is long if one member alone would keep the others waiting.
void Program::list_latent_tiles(int member, const LatentAttention& attention, const std::optional<Rows>& selection) {
  auto& own = latent_->members[member];
  const int tokens = int(tokens_.size()), heads = attention.heads;
  own.lengths.clear(), own.short_tiles.clear(), own.long_tiles.clear();
  for (int token = 0; token < tokens; ++token) {
    const int* slots = selection ? selected_slots(*selection, token) : nullptr;
    const auto is_slot = [](int slot) { return slot != kUnselected; };
    own.lengths.push_back(slots ? int(std::partition_point(slots, slots + selection->width, is_slot) - slots)
                                : own.seen.count(tokens_[token].sight, {attention.rank, spread_}));
  }
  const auto extends = [&](const Token& earlier, const Token& later) {
    return !selection && earlier.chunk == later.chunk && sees_all_before(earlier.sight) && sees_all_before(later.sight);
  };
  int64_t work = 0;
  for (int first = 0, last; first < tokens; first = last) {
    for (last = first + 1; last < tokens && extends(tokens_[last - 1], tokens_[last]);) ++last;
    for (int row = first * heads; row < last * heads; row += kLatentRows) {
      const int rows = std::min(kLatentRows, last * heads - row);
      own.short_tiles.push_back({row, rows, std::max(1, parts_in(own.lengths[(row + rows - 1) / heads]))});
      work += rows * own.short_tiles.back().parts;
    }
  }
  const auto is_long = [&](const LatentTile& tile) {
    return team_.size() > 1 && tile.parts > 1 && int64_t(8) * team_.size() * tile.rows * tile.parts > work;
  };
  std::copy_if(own.short_tiles.begin(), own.short_tiles.end(), std::back_inserter(own.long_tiles), is_long);
  own.short_tiles.erase(std::remove_if(own.short_tiles.begin(), own.short_tiles.end(), is_long), own.short_tiles.end());
}

void Program::attend_latent(Rows absorbed, std::optional<Rows> selection, LatentAttention attention, Rows log_masses,
                            Rows mixed) {
  const int heads = attention.heads, width = attention.cache[0].width, dim = width + attention.cache[1].width;
  const int round_parts = kPartsInRound * team_.size();
  if (heads == 0) return;
  LatentScratch& shared = latent_scratch();
  shared.softmaxes.resize(std::max(shared.softmaxes.size(), size_t(max_tokens_) * heads));
  shared.shared_sums.reserve(round_parts * sums_floats(attention));
  for (auto& own : shared.members) own.sums.reserve(sums_floats(attention));

  operations_.push_back([=, &shared](int member) {
    list_latent_tiles(member, attention, selection);
    if (member == 0) shared.next_tile = 0;
    const auto [first_token, last_token] = share(count(log_masses), member);
    std::fill(log_masses[first_token], log_masses[last_token], 0.f);
  });
  operations_.push_back([=, &shared](int member) {
    auto& own = shared.members[member];
    const LatentTile* begun = nullptr;

    const auto attend = [&](const LatentTile& tile, int part, const PartSums& sums) {
      if (std::exchange(begun, &tile) != &tile) {
        const int last = (tile.first + tile.rows - 1) / heads;
        const int* blocks = tokens_[last].chunk->tables[attention.table].data();
        const int* slots = selection ? selected_slots(*selection, last)
                                     : own.seen.list(tokens_[last].sight, blocks, {attention.rank, spread_});
        const auto query = [&](int i) { return absorbed[(tile.first + i) / heads] + (tile.first + i) % heads * dim; };
        own.reader.begin(attention, tile.rows, query, slots, own.lengths[last]);
      }
      float seen[kLatentRows] = {};
      for (int i = 0; i < tile.rows; ++i) seen[i] = own.lengths[(tile.first + i) / heads] - part * kPartTokens;
      kernels_.attend_part(own.reader.part(part), seen, sums);
    };

    // Each row takes its parts in order.
    const auto add_up = [&](const LatentTile& tile, int part, const PartSums& sums, Span rows) {
      for (int i = rows.first; i < rows.last; ++i) {
        const int token = (tile.first + i) / heads, head = (tile.first + i) % heads;
        auto& [peak, mass] = shared.softmaxes[tile.first + i];
        float* result = mixed[token] + head * width;
        if (part == 0) peak = -INFINITY, mass = 0, std::fill_n(result, width, 0.f);
        if (sums.masses[i] != 0) {
          // As in the kernels, a tiny weight becomes 0 and not a slow subnormal.
          const float higher = std::max(peak, sums.peaks[i]);
          const auto faded = [&](float from) { return from - higher < -70 ? 0.f : std::exp(from - higher); };
          const float kept = faded(peak), added = faded(sums.peaks[i]);
          kernels_.blend(result, kept, sums.mixed + i * padded(width), added, width);
          peak = higher, mass = mass * kept + sums.masses[i] * added;
        }
        if (part + 1 < tile.parts) continue;
        if (mass != 0) kernels_.blend(result, 1 / mass, result, 0, width);
        log_masses[token][attention.rank * heads + head] = peak + std::log(mass);
      }
    };

    for (int left; (left = int(own.short_tiles.size()) - shared.next_tile++) > 0;) {  // the later ones see more
      const LatentTile& tile = own.short_tiles[left - 1];
      for (int part = 0; part < tile.parts; ++part) {
        attend(tile, part, sums_at(own.sums.data()));
        add_up(tile, part, sums_at(own.sums.data()), {0, tile.rows});
      }
    }

    own.parts.clear();
    for (int tile = 0; tile < int(own.long_tiles.size()); ++tile) {
      for (int part = 0; part < own.long_tiles[tile].parts; ++part) own.parts.push_back({tile, part});
    }
    const auto sums_of = [&](int i) { return sums_at(shared.shared_sums.data() + i * sums_floats(attention)); };
    for (int done = 0; done < int(own.parts.size()); done += round_parts) {
      const int size = std::min(round_parts, int(own.parts.size()) - done);
      const auto* parts = own.parts.data() + done;
      if (done) team_.barrier(member);
      const auto [first, last] = share(size, member);
      for (int i = first; i < last; ++i) attend(own.long_tiles[parts[i].first], parts[i].second, sums_of(i));
      team_.barrier(member);
      for (int i = 0; i < size; ++i) {
        const LatentTile& tile = own.long_tiles[parts[i].first];
        add_up(tile, parts[i].second, sums_of(i), share(tile.rows, member));
      }
    }
  });
}

}  // namespace shardwise
