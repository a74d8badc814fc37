#include "experts.h"

#include <algorithm>
#include <cmath>

namespace shardwise {
namespace {

// In double precision, so that every maths library rounds to the same float.
float sigmoid(float x) { return float(1 / (1 + std::exp(-double(x)))); }

// The indices of the `wanted` largest keys, largest first. The lower index wins a tie.
void find_best(const float* keys, int count, int wanted, int* best) {
  float least = 0;
  for (int index = 0; index < count; ++index) {
    if (index >= wanted && keys[index] <= least) continue;
    const int last = std::min(index, wanted - 1);
    int place = last;
    for (; place > 0 && keys[best[place - 1]] < keys[index]; --place) best[place] = best[place - 1];
    best[place] = index;
    least = keys[best[last]];
  }
}

}  // namespace

void Dispatch::reserve(int experts, int choices) {
  const size_t size = std::max(keys_.size(), size_t(experts) + 1);
  keys_.resize(size);
  group_keys_.resize(size);
  best_.resize(size);
  starts_.resize(size);
  sorted.reserve(choices);
  batches.reserve(choices);
}

void Dispatch::mask_groups(const Routing& routing, int experts) {
  const int size = experts / routing.groups;
  for (int group = 0; group < routing.groups; ++group) {
    const float* keys = &keys_[group * size];
    int pair[2];
    find_best(keys, size, 2, pair);
    group_keys_[group] = keys[pair[0]] + keys[pair[1]];
  }
  find_best(group_keys_.data(), routing.groups, routing.groups, best_.data());
  for (int i = routing.chosen_groups; i < routing.groups; ++i) std::fill_n(&keys_[best_[i] * size], size, -INFINITY);
}

void Dispatch::choose(const Routing& routing, const float* logits, int experts, int row, Choice* choices) {
  const bool is_corrected = !routing.correction_bias.empty();
  for (int expert = 0; expert < experts; ++expert) {
    const float key = is_corrected ? sigmoid(logits[expert]) + routing.correction_bias[expert] : logits[expert];
    keys_[expert] = std::isnan(key) ? INFINITY : key;  // a NaN is chosen, so that it shows in the result
  }
  if (routing.chosen_groups < routing.groups) mask_groups(routing, experts);
  find_best(keys_.data(), experts, routing.chosen, best_.data());

  const auto score = [&](int expert) {
    return routing.is_sigmoid ? sigmoid(logits[expert]) : std::exp(logits[expert] - logits[best_[0]]);
  };
  float total = routing.epsilon;
  for (int i = 0; i < routing.chosen; ++i) {
    choices[i] = {best_[i], row, score(best_[i])};
    total += choices[i].weight;
  }
  if (!routing.renormalize) {
    total = routing.is_sigmoid;
    for (int expert = 0; !routing.is_sigmoid && expert < experts; ++expert) total += score(expert);
  }
  for (int i = 0; i < routing.chosen; ++i) {
    const float own_scale = routing.expert_scales.empty() ? 1.f : routing.expert_scales[best_[i]];
    choices[i].weight = choices[i].weight / total * routing.scale * own_scale;
  }
}

void Dispatch::sort(const Choice* choices, int count, const std::vector<char>& is_held, int most_rows) {
  const int experts = int(is_held.size());
  std::fill_n(starts_.begin(), experts, 0);
  for (int i = 0; i < count; ++i) starts_[choices[i].expert] += is_held[choices[i].expert];
  batches.clear();
  int first = 0;
  for (int expert = 0; expert < experts; ++expert) {
    int left = starts_[expert];
    starts_[expert] = first;
    while (left > 0) {
      const int rows = left / ((left + most_rows - 1) / most_rows);
      batches.push_back({expert, first, rows});
      first += rows;
      left -= rows;
    }
  }
  sorted.resize(first);
  for (int i = 0; i < count; ++i) {
    if (is_held[choices[i].expert]) sorted[starts_[choices[i].expert]++] = choices[i];
  }
}

}  // namespace shardwise
