// Running a step: which operations need a barrier between them, and the all-reduce.
#include "program.h"

#include <utility>

namespace shardwise {
namespace {

constexpr size_t kLaneFloats = 4096;  // a shorter piece of an all-reduce is not worth a thread

// Whatever the members' speeds, so that their rows are those of their lanes on every rank.
Span even_share(int items, int index, int among) {
  const auto start = [&](int64_t of) { return int((items * of + among - 1) / among); };
  return {start(index), start(index + 1)};
}

bool have_same_rows(const Rows& a, const Rows& b) { return a.count == b.count && a.outputs_only == b.outputs_only; }

}  // namespace

Program::Program(const Kernels& kernels, Group group, Team& team, int max_tokens, int max_outputs, int cache_blocks,
                 int spread)
    : kernels_(kernels),
      group_(std::move(group)),
      team_(team),
      max_tokens_(max_tokens),
      max_outputs_(max_outputs),
      cache_blocks_(cache_blocks),
      spread_(spread),
      scratch_(team.size()) {}

Span Program::share(int items, int member) const {
  return {int(team_.share_start(items, member)), int(team_.share_start(items, member + 1))};
}

// Buffers are reused. If one's rows lie elsewhere in its next use, they may be another member's.
bool Program::can_join(const Operation& earlier, const Operation& later) const {
  if (earlier.for_team || !have_same_rows(earlier.rows, later.rows)) return false;
  const auto end = [&](const Rows& x) { return x[x.count >= 0 ? x.count : x.outputs_only ? max_outputs_ : max_tokens_]; };
  for (const Rows& a : earlier.operands) {
    for (const Rows& b : later.operands) {
      const bool coincide = a.data == b.data && padded(a.width) == padded(b.width) && have_same_rows(a, b);
      if (!coincide && a.data < end(b) && b.data < end(a)) return false;
    }
  }
  return true;
}

void Program::add_row_wise(Rows rows, std::vector<Rows> operands, Operation::RowWise body) {
  Operation added(rows);
  added.operands = std::move(operands);
  added.operands.push_back(rows);
  if (operations_.empty() || !can_join(operations_.back(), added)) operations_.emplace_back(rows);
  Operation& last = operations_.back();
  last.row_wise.push_back(std::move(body));
  last.operands.insert(last.operands.end(), added.operands.begin(), added.operands.end());
}

// All the members call it together.
int Program::lanes(int member) {
  SharedGroup& group = *std::get<SharedGroup*>(group_);
  if (!group.lanes()) team_.barrier(member, nullptr, [&] { group.open_lanes(team_.size()); });
  return group.lanes();
}

void Program::reduce(Rows x) {
  if (!std::holds_alternative<SharedGroup*>(group_)) {
    const bool follows_linear = last_linear_.out == x.data && last_linear_.operations == operations_.size();
    if (follows_linear) *last_linear_.is_sent = std::holds_alternative<NetworkGroup*>(group_);
    return add_fallible_all_reduce(x.data, [=] { return size_t(x[count(x)] - x.data); });
  }
  add_row_wise(x, {}, [=, &group = *std::get<SharedGroup*>(group_)](int member, Span own) {
    const auto sum = [&](Span rows, int lane) {
      group.all_reduce(x[rows.first], x[rows.last] - x[rows.first], lane, &scratch_[member].lookahead);
    };
    if (count(x) <= 1 || (group.ranks() == 1 && member == 0)) return sum(own, 0);
    if (group.ranks() == 1) return;
    const int among = lanes(member);
    if (among == team_.size()) return sum(own, member);
    team_.barrier(member);  // another rank has other threads, and so other rows for each
    for (int lane = member; lane < among; lane += team_.size()) sum(even_share(count(x), lane, among), lane);
    team_.barrier(member);
  });
}

void Program::all_reduce(float* values, size_t count) {
  if (!std::holds_alternative<SharedGroup*>(group_)) return add_fallible_all_reduce(values, [count] { return count; });
  SharedGroup* group = std::get<SharedGroup*>(group_);
  const int pieces = int((count + kLaneFloats - 1) / kLaneFloats);
  if (pieces <= 2 || group->ranks() == 1) return add_eager(1, 0, [=](Span) { group->all_reduce(values, count); });
  operations_.push_back([=](int member) {
    for (int lane = member, among = lanes(member); lane < among; lane += team_.size()) {
      const auto [first, last] = even_share(pieces, lane, among);
      const size_t start = first * kLaneFloats;
      if (first < last) group->all_reduce(values + start, std::min(last * kLaneFloats, count) - start, lane);
    }
  });
}

void Program::add_fallible_all_reduce(float* values, std::function<size_t()> count) {
  operations_.push_back([=, next = operations_.size() + 1](int member) {
    if (member != 0) return;
    try {
      if (NetworkGroup* const* network = std::get_if<NetworkGroup*>(&group_)) {
        (*network)->all_reduce(values, count(), &scratch_[0].lookahead);
      } else {
        std::get<AllReduce>(group_)(values, count());
      }
    } catch (const std::exception&) {
      failure_ = std::current_exception();
      stop_ = next;
    }
  });
}

std::vector<std::vector<float>> Program::run(std::vector<Chunk> chunks, std::vector<Span> spans, bool capturing) {
  begin_step(std::move(chunks), std::move(spans));
  capturing_ = capturing;
  captured_.clear();
  for (size_t i = 0; capturing && i < capture_widths_.size(); ++i) captured_.emplace_back(output_rows_.size() * capture_widths_[i]);
  walk();
  return std::exchange(captured_, {});
}

// If it is for one member, only one may call this.
void Program::perform(const Operation& operation, int member) {
  if (operation.for_team) return operation.for_team(member);
  const int rows = count(operation.rows);
  const Span own = is_for_one(operation) ? Span{0, rows} : even_share(rows, member, team_.size());
  for (const Operation::RowWise& body : operation.row_wise) body(member, own);
}

// Operations on a single row run inside the barrier that comes before them.
void Program::walk() {
  const size_t size = operations_.size();
  stop_ = size;
  team_.run([=](int member) {
    for (size_t index = 0; index < stop_.load(std::memory_order_relaxed);) {
      if (member == 0 || !is_for_one(operations_[index])) perform(operations_[index], member);
      const size_t next = ++index;
      if (next == size) break;  // the job ends with a barrier
      while (index < size && is_for_one(operations_[index])) ++index;
      team_.barrier(member, &scratch_[member].lookahead, [&] {
        for (size_t each = next; each < index; ++each) perform(operations_[each], member);
      });
    }
  });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

}  // namespace shardwise
