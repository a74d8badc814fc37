// A mixture of experts: how a token chooses its experts, and a step's tokens sorted by expert.
#pragma once

#include <vector>

namespace shardwise {

// As in backends/interface.py.
struct Routing {
  int chosen;
  bool is_sigmoid, renormalize;
  float epsilon, scale;
  int groups, chosen_groups;
  bool weighs_inputs;
  std::vector<float> correction_bias, expert_scales;  // by expert, or empty
};

struct Choice {
  int expert, row;
  float weight;
};

// Consecutive sorted choices of one expert, which are multiplied together.
struct Batch {
  int expert, first, rows;
};

// Each thread has its own, since sorting again costs less than a barrier.
class Dispatch {
 public:
  void reserve(int experts, int choices);
  // Writes a row's `routing.chosen` choices. Equal logits give equal choices on any processor.
  void choose(const Routing& routing, const float* logits, int experts, int row, Choice* choices);
  // By expert and then by row, without the experts that other ranks hold.
  void sort(const Choice* choices, int count, const std::vector<char>& is_held, int most_rows);

  std::vector<Choice> sorted;
  std::vector<Batch> batches;

 private:
  void mask_groups(const Routing& routing, int experts);

  std::vector<float> keys_, group_keys_;
  std::vector<int> best_, starts_;
};

}  // namespace shardwise
