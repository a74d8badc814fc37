// Sampling's passes over this rank's logits, on all its threads. engine/sampling/sampler.py is the twin.
// Rows are read in fixed parts, so no result depends on the number of threads.
#pragma once

#include <array>
#include <vector>

#include "kernels.h"
#include "team.h"

namespace shardwise {

// As in backends/sampling.py.
struct Penalties {
  const float* logits;
  float* scores;
  std::vector<int> seen;
  float repetition;
  std::vector<int> generated, counts;
  double presence, frequency;
};

struct Draw {
  const float *logits, *scores;
  double temperature, cutoff;
  std::array<uint32_t, 2> key;
};

struct Survey {
  const float* scores;
  bool rules_out;
  double temperature;
  int count;
  float floor;
};

struct Best {
  double score;
  int column;
};

struct Surveyed {
  double log_mass;
  std::vector<int> columns;
  std::vector<double> scores;
};

class LogitScanner {
 public:
  // Rows have `width` columns, for the token ids from `first_id` on.
  LogitScanner(const Kernels& kernels, Team& team, int first_id, int width);

  int width() const { return width_; }
  void rule_out(std::vector<int> columns);
  void penalize(const std::vector<Penalties>& rows);
  std::vector<Best> draw(const std::vector<Draw>& rows);
  std::vector<Surveyed> survey(const std::vector<Survey>& rows);

 private:
  struct Part;

  void check(const std::vector<int>& columns) const;
  template <class OfPart, class OfRow>
  void scan(int rows, OfPart of_part, OfRow of_row);
  void read(const float* row, int part, bool rules_out, Part& out) const;
  void draw_in(const Draw& row, int part, Best& best) const;
  double log_mass(const Survey& row, const float* peaks, const float* sums) const;
  void find_highest(const Survey& row, const float* peaks, Surveyed& out) const;

  const Kernels& kernels_;
  Team& team_;
  const int first_id_, width_, parts_;
  std::vector<int> ruled_out_;  // ascending
};

}  // namespace shardwise
