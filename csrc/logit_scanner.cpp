#include "logit_scanner.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace shardwise {
namespace {

constexpr int kBlock = 64;  // columns that are skipped together if their highest score is too low
constexpr int kPartBlocks = 16, kPart = kBlock * kPartBlocks;
constexpr double kMostNoise = 23;  // -log(2^-33), rounded up

// MurmurHash3's finalizer, as in engine/sampling/noise.py.
uint32_t scrambled(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  return bits ^ bits >> 16;
}

double gumbel(uint32_t bits) { return -std::log(-std::log((bits + 0.5) * 0x1p-32)); }

// -log(-log(u)) is at most -log(1 - u), and the leading ones of u bound that. It spares nearly all the logarithms.
double gumbel_bound(uint32_t bits) { return (__builtin_clzll(uint64_t(~bits) * 2 + 1) - 30) * 0.6932; }

float highest(const float* values, int count) { return *std::max_element(values, values + count); }

}  // namespace

struct LogitScanner::Part {
  alignas(64) float scores[kPart];  // padded with -infinity
  float peaks[kPartBlocks];         // infinity where a block has a NaN
};

LogitScanner::LogitScanner(const Kernels& kernels, Team& team, int first_id, int width)
    : kernels_(kernels), team_(team), first_id_(first_id), width_(width), parts_((width + kPart - 1) / kPart) {}

void LogitScanner::check(const std::vector<int>& columns) const {
  if (std::any_of(columns.begin(), columns.end(), [&](int column) { return column < 0 || column >= width_; })) {
    throw std::invalid_argument("a column lies outside the logits");
  }
}

void LogitScanner::rule_out(std::vector<int> columns) {
  check(columns);
  std::sort(columns.begin(), columns.end());
  ruled_out_ = std::move(columns);
}

// Members share the parts of all the rows, each taking consecutive ones. Then they share the rows.
template <class OfPart, class OfRow>
void LogitScanner::scan(int rows, OfPart of_part, OfRow of_row) {
  const auto for_share = [&](int items, int member, auto body) {
    const int first = int(team_.share_start(items, member)), last = int(team_.share_start(items, member + 1));
    for (int item = first; item < last; ++item) body(item, item == first);
  };
  team_.run([&](int member) {
    for_share(rows * parts_, member, [&](int item, bool is_first) { of_part(item / parts_, item % parts_, is_first); });
    team_.barrier(member);
    for_share(rows, member, [&](int row, bool) { of_row(row); });
  });
}

void LogitScanner::penalize(const std::vector<Penalties>& rows) {
  for (const Penalties& row : rows) {
    check(row.seen), check(row.generated);
    if (row.counts.size() != row.generated.size()) throw std::invalid_argument("each generated token needs a count");
  }
  const auto copy = [&](int row, int part, bool) {
    const int first = part * kPart;
    std::copy_n(rows[row].logits + first, std::min(kPart, width_ - first), rows[row].scores + first);
  };
  scan(int(rows.size()), copy, [&](int index) {
    const Penalties& row = rows[index];
    for (const int column : row.seen) {
      float& score = row.scores[column];
      score = score > 0 ? score / row.repetition : score * row.repetition;
    }
    for (size_t i = 0; i < row.counts.size(); ++i) row.scores[row.generated[i]] -= row.presence + row.frequency * row.counts[i];
  });
}

void LogitScanner::read(const float* row, int part, bool rules_out, Part& out) const {
  const int first = part * kPart, last = std::min(first + kPart, width_);
  std::fill(std::copy(row + first, row + last, out.scores), out.scores + kPart, -INFINITY);
  auto column = std::lower_bound(ruled_out_.begin(), ruled_out_.end(), first);
  for (; rules_out && column != ruled_out_.end() && *column < last; ++column) out.scores[*column - first] = -INFINITY;
  kernels_.find_peaks(out.scores, kPartBlocks, kBlock, out.peaks);
}

// Of equals, the first wins.
void LogitScanner::draw_in(const Draw& row, int part, Best& best) const {
  Part own;
  read(row.logits, part, false, own);
  const bool is_broken = highest(own.peaks, kPartBlocks) == INFINITY;
  const auto ruled_out = std::lower_bound(ruled_out_.begin(), ruled_out_.end(), part * kPart);
  const bool rules_out = ruled_out != ruled_out_.end() && *ruled_out < (part + 1) * kPart;
  if (row.scores != row.logits || rules_out) read(row.scores, part, true, own);
  if (is_broken || highest(own.peaks, kPartBlocks) == INFINITY) best = {INFINITY, 0};

  for (int block = 0; block < kPartBlocks; ++block) {
    const float* scores = own.scores + block * kBlock;
    const int first = part * kPart + block * kBlock;
    if (!row.temperature) {
      if (own.peaks[block] <= best.score) continue;
      best = {own.peaks[block], first + int(std::find(scores, scores + kBlock, own.peaks[block]) - scores)};
      continue;
    }
    const double peak = own.peaks[block] / row.temperature;
    if (peak < row.cutoff || peak + kMostNoise <= best.score) continue;
    uint32_t bits[kBlock];
    for (int i = 0; i < kBlock; ++i) bits[i] = scrambled(scrambled((first_id_ + first + i) ^ row.key[0]) ^ row.key[1]);
    for (int i = 0; i < kBlock; ++i) {
      if (peak + gumbel_bound(bits[i]) <= best.score) continue;
      const double score = scores[i] / row.temperature;
      if (score < row.cutoff || score + gumbel_bound(bits[i]) <= best.score) continue;
      if (const double noisy = score + gumbel(bits[i]); noisy > best.score) best = {noisy, first + i};
    }
  }
}

std::vector<Best> LogitScanner::draw(const std::vector<Draw>& rows) {
  std::vector<Best> bests(rows.size(), {-INFINITY, 0}), by_part(rows.size() * parts_);
  const auto of_part = [&](int row, int part, bool is_first) {
    Best* place = &by_part[row * parts_ + part];
    Best best = is_first || part == 0 ? Best{-INFINITY, 0} : place[-1];  // a higher bar skips more
    draw_in(rows[row], part, best);
    *place = best;
  };
  scan(int(rows.size()), of_part, [&](int row) {
    for (int item = row * parts_; item < (row + 1) * parts_; ++item) {
      if (by_part[item].score > bests[row].score) bests[row] = by_part[item];
    }
  });
  return bests;
}

// Each part's sum is relative to its own peak.
double LogitScanner::log_mass(const Survey& row, const float* peaks, const float* sums) const {
  const double peak = parts_ ? highest(peaks, parts_ * kPartBlocks) : -INFINITY;
  if (!std::isfinite(peak)) return peak;
  double total = 0;
  for (int part = 0; part < parts_; ++part) {
    total += sums[part] * std::exp((highest(peaks + part * kPartBlocks, kPartBlocks) - peak) / row.temperature);
  }
  return peak / row.temperature + std::log(total);
}

// So many blocks reach the count-th highest of their peaks, so no lower score is wanted.
void LogitScanner::find_highest(const Survey& row, const float* peaks, Surveyed& out) const {
  const int blocks = (width_ + kBlock - 1) / kBlock, count = std::min(row.count, width_);
  if (count <= 0) return;
  float least = -INFINITY;
  if (count <= blocks) {
    std::vector<float> best(count);
    std::partial_sort_copy(peaks, peaks + blocks, best.begin(), best.end(), std::greater<>());
    least = best.back();
  }
  std::vector<std::pair<float, int>> found;  // negated, so that of equals the first wins
  auto ruled_out = ruled_out_.begin();
  for (int block = 0; block < blocks; ++block) {
    if (peaks[block] < least) continue;
    for (int column = block * kBlock; column < std::min((block + 1) * kBlock, width_); ++column) {
      float score = std::isnan(row.scores[column]) ? INFINITY : row.scores[column];
      while (ruled_out != ruled_out_.end() && *ruled_out < column) ++ruled_out;
      if (row.rules_out && ruled_out != ruled_out_.end() && *ruled_out == column) score = -INFINITY;
      if (score >= least) found.emplace_back(-score, column);
    }
  }
  std::nth_element(found.begin(), found.begin() + count - 1, found.end());
  for (int i = 0; i < count; ++i) {
    out.columns.push_back(found[i].second);
    out.scores.push_back(-found[i].first / row.temperature);
  }
}

std::vector<Surveyed> LogitScanner::survey(const std::vector<Survey>& rows) {
  std::vector<Surveyed> results(rows.size());
  std::vector<float> sums(rows.size() * parts_), peaks(sums.size() * kPartBlocks);
  const auto of_part = [&](int row, int part, bool) {
    const Survey& survey = rows[row];
    Part own;
    read(survey.scores, part, survey.rules_out, own);
    const float scale = float(std::clamp(1 / survey.temperature, 1e-30, 1e30)), peak = highest(own.peaks, kPartBlocks);
    sums[row * parts_ + part] = peak > survey.floor ? kernels_.sum_exponentials(own.scores, kPart, peak, scale, survey.floor) : 0;
    std::copy_n(own.peaks, kPartBlocks, &peaks[(row * parts_ + part) * kPartBlocks]);
  };
  scan(int(rows.size()), of_part, [&](int row) {
    const float* own_peaks = peaks.data() + row * parts_ * kPartBlocks;
    results[row].log_mass = log_mass(rows[row], own_peaks, sums.data() + row * parts_);
    find_highest(rows[row], own_peaks, results[row]);
  });
  return results;
}

}  // namespace shardwise
