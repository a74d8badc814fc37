// The indexer of sparse attention: scoring the cached tokens for each new one, and selecting the best.
#include <cfloat>
#include <cmath>
#include <numeric>

#include "latent.h"

namespace shardwise {
namespace {

// Leaves the places of the `wanted` highest scores in `best`, ascending. Of equal ones, the earlier wins.
void find_best(const float* scores, int count, int wanted, std::vector<int>& best) {
  best.resize(count);
  std::iota(best.begin(), best.end(), 0);
  if (count <= wanted) return;
  const auto is_better = [&](int a, int b) { return scores[a] != scores[b] ? scores[a] > scores[b] : a < b; };
  std::nth_element(best.begin(), best.begin() + wanted, best.end(), is_better);
  best.resize(wanted);
  std::sort(best.begin(), best.end());
}

}  // namespace

// In rounds of one token for each member. They share the scoring of all those, and then each selects for its own.
void Program::select_kept(Rows queries, Rows key, Rows weights, Rows angles, LatentAttention indexer, Rows best_scores,
                          Rows selection) {
  add_cache(indexer);
  LatentScratch& shared = latent_scratch();
  const int pairs = angles.width / 2, wanted = selection.width;
  const Spread spread{indexer.rank, spread_};
  for_each_row(key, {queries, weights, angles}, [=](int row) {
    const auto rotate = [&](float* x) { kernels_.rotate(x, angles[row], angles[row] + pairs, pairs, indexer.interleaved); };
    for (int head = 0; head < indexer.heads; ++head) rotate(queries[row] + head * key.width);
    rotate(key[row]);
    store_if_kept(row, indexer, 0, key[row]);
    std::fill(weights[row] + weights.width, weights[row + 1], 0.f);
  });
  operations_.push_back([=, &shared](int member) {
    auto& own = shared.members[member];
    const auto slots_of = [&](int token) {
      return own.seen.list(tokens_[token].sight, tokens_[token].chunk->tables[indexer.table].data(), spread);
    };
    for (int done = 0; done < count(key); done += team_.size()) {
      const int size = std::min(team_.size(), count(key) - done);
      own.parts.clear(), own.lengths.clear();
      for (int i = 0; i < size; ++i) {
        own.lengths.push_back(own.seen.count(tokens_[done + i].sight, spread));
        const bool has_choice = tokens_[done + i].sight.position >= wanted;
        for (int part = 0; has_choice && part < parts_in(own.lengths[i]); ++part) own.parts.push_back({i, part});
      }
      if (member < size) own.scores.assign(own.lengths[member], 0.f);
      team_.barrier(member);
      const auto [first, last] = share(int(own.parts.size()), member);
      for (int index = first; index < last; ++index) {
        const auto [i, part] = own.parts[index];
        const float* heads = queries[done + i];
        const auto query = [&](int head) { return heads + head * key.width; };
        if (index == first || part == 0) {
          own.reader.begin(indexer, indexer.heads, query, slots_of(done + i), own.lengths[i]);
        }
        float* scores = shared.members[i].scores.data() + part * kPartTokens;
        kernels_.index_part(own.reader.part(part), weights[done + i], scores);
      }
      team_.barrier(member);
      if (member >= size) continue;
      const int token = done + member, *slots = slots_of(token);
      for (float& score : own.scores) score = score > -FLT_MAX ? score : -FLT_MAX;  // a NaN cannot be sorted
      find_best(own.scores.data(), int(own.scores.size()), wanted, own.order);
      std::fill(best_scores[token], best_scores[token + 1], 0.f);
      for (int i = 0; i < wanted; ++i) {
        const bool is_found = i < int(own.order.size());
        selected_slots(selection, token)[i] = is_found ? slots[own.order[i]] : kUnselected;
        best_scores[token][indexer.rank * wanted + i] = is_found ? own.scores[own.order[i]] : -INFINITY;
      }
    }
  });
}

void Program::keep_best(Rows best_scores, int rank, Rows selection) {
  operations_.push_back([=](int member) {
    std::vector<int>& best = latent_->members[member].order;
    const auto [first, last] = share(count(selection), member);
    for (int token = first; token < last; ++token) {
      int *slots = selected_slots(selection, token), *next = slots;
      find_best(best_scores[token], best_scores.width, selection.width, best);
      for (const int place : best) {
        if (place / selection.width == rank) *next++ = slots[place % selection.width];
      }
      std::fill(next, slots + selection.width, kUnselected);
    }
  });
}

}  // namespace shardwise
