// A decoder step as a list of operations, recorded once and walked by every thread of the rank.
// It owns none of the weights, caches or activations that it points at.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "adapters.h"
#include "experts.h"
#include "kernels.h"
#include "network_group.h"
#include "shared_group.h"
#include "team.h"
#include "tile_view.h"

namespace shardwise {

// Activations: a row for each token of the step, or only for those whose logits are wanted.
struct Rows {
  float* data;
  int width;
  bool outputs_only;
  int count = -1;  // if it has a number of rows of its own

  float* operator[](int row) const { return data + size_t(row) * padded(width); }
};

constexpr int kFreed = -1;  // in a block table, for a block that no token attends to any more

constexpr int kNoState = -1;  // as a segment's source: zeros

// Tokens that take a recurrent state from one slot to another, or to the same.
struct Segment {
  int tokens, source, target;
  int row;  // its first in the step
};

// The slots of one recurrent operation.
struct State {
  float* data;
  size_t stride;
  int slots;

  float* operator[](int slot) const { return data + slot * stride; }
};

constexpr int kMaxTileRows = 16;

// Consecutive tokens of one sequence. The last `outputs` of them get logits.
struct Chunk {
  std::vector<int> tokens;
  int start;
  std::vector<std::vector<int>> tables;  // of blocks, by group of layers
  int outputs;
  int length;                               // of the whole sequence
  std::vector<int> parents;                 // of the last tokens, if they are a tree: an earlier one of them, or -1
  std::vector<std::pair<int, int>> copies;  // blocks that are copied first: source and target
  std::vector<std::array<int, 3>> coordinates;  // of its first tokens; the others have position + shift on each axis
  int shift;
  std::vector<std::pair<int, int>> images;  // first and stop of each one's positions
  std::vector<Segment> segments;            // they cover its tokens, if the program has a recurrent state
  int adapter = 0;                          // its place in MatrixChanges; 0 changes nothing
};

struct Rotary {
  std::vector<float> frequencies;
  float scale;
  std::vector<float> long_frequencies;  // for sequences longer than `short_length`, if there are any
  int short_length;
  std::vector<int> axes;  // by frequency, which of a token's coordinates turns it; with none, its position
};

// Queries are multiplied by 1 + factor * log(1 + (position + offset) / period).
struct QueryScaling {
  float factor;
  int period, offset;
};

struct Attention {
  char* cache;  // [block][KV head][keys, values][16 * padded dim, and any scales]
  DType dtype;
  size_t block_bytes;  // more than its heads take, if it shares the cache with a layer that needs more
  int table;           // which of a chunk's
  int dim;
  std::vector<int> group_starts;  // query heads [starts[i], starts[i + 1]) read KV head i
  std::vector<float> slopes;
  float scale, soft_cap;
  Window window;
  bool interleaved;
  std::optional<Norm> query_norm, key_norm, value_norm;
  std::optional<QueryScaling> query_scaling;
  std::vector<float> sinks;  // for each head, or none
  bool stores;               // otherwise it takes only queries, which may be only those of the outputs

  int heads() const { return group_starts.back(); }
  int kv_heads() const { return int(group_starts.size()) - 1; }
  CacheHead head(int index) const;
};

// Gated delta net, or Mamba-2. See `Recurrence` in backends/interface.py.
struct Recurrence {
  State state;
  std::vector<int> group_starts;  // heads [starts[i], starts[i + 1]) read query and key i
  int key_dim, value_dim;
  bool delta_rule;
  std::vector<float> rates, step_biases, skips;  // by head
  float least_step, most_step;

  int heads() const { return group_starts.back(); }
  int groups() const { return int(group_starts.size()) - 1; }
};

// Of consecutive columns.
struct Move {
  int source, target, width;
};

struct NormGroup {
  Span columns, counted;  // this rank's, and those of them that no earlier rank has too
  int size;               // over all the ranks
};

// An RMSNorm of each group. Columns after the last stay as they are.
struct GroupNorm {
  std::vector<NormGroup> groups;
  const float* weight;
  float epsilon;
};

// f(gate(x)) * matrix(x), or f(matrix(x)) with no gate.
struct Projection {
  Matrix matrix;
  std::optional<Matrix> gate;
  std::optional<Activation> activation;
  MatrixChanges changes, gate_changes;  // only `linear` and `linears` take any

  bool packs_apart() const;  // the gate wants its inputs laid out otherwise
};

struct Expert {
  Projection up, down;
};

// Float storage on cache-line boundaries that only grows.
class Scratch {
 public:
  void reserve(size_t count) { lines_.resize(std::max(lines_.size(), count / kPanel + 1)); }
  float* data() { return lines_.data()->values; }

 private:
  struct alignas(64) Line {
    float values[kPanel];
  };
  std::vector<Line> lines_;
};

// latent.h has these.
struct HeadColumns;
struct LatentAttention;
struct LatentScratch;

// Replaces values by their sum over the ranks. Only the thread that runs the program calls it, and it may throw.
using AllReduce = std::function<void(float* values, size_t count)>;
using Group = std::variant<SharedGroup*, NetworkGroup*, AllReduce>;

// What the team does between two barriers: one operation that it shares out by itself, or several in which a row
// of the result depends only on that row of the inputs. A member takes its rows through all of those.
struct Operation {
  using RowWise = std::function<void(int member, Span rows)>;

  template <class Body, class = std::enable_if_t<std::is_invocable_v<Body, int>>>
  Operation(Body body) : for_team(std::move(body)) {}
  explicit Operation(Rows counted) : rows(counted) {}

  std::function<void(int member)> for_team;
  Rows rows{};  // whose number is shared out
  std::vector<RowWise> row_wise;
  std::vector<Rows> operands;  // of all of those
};

// Operations that were taken out of a program, to be run by it later.
struct Routine {
  std::vector<Operation> operations;
  std::vector<Matrix> matrices;
};

// Matrices of one shape, of which each row of a product chooses one.
struct MatrixStack {
  explicit MatrixStack(std::vector<Matrix> given);

  std::vector<Matrix> matrices;
  std::vector<char> is_held;  // with one more place, for the choices that are outside the stack
  size_t packed_floats = 0;   // the most that a row of inputs takes
};

// A float32 tensor as torch lays it out. Its shape is that of its operation.
struct Strided {
  float* data;
  std::vector<int64_t> strides;
};

enum class Arithmetic { copy, add, subtract, multiply, divide, inverse_root };

class Program {
 public:
  // Programs that share a team must run in turns. The cache is split by position over `spread` ranks.
  Program(const Kernels& kernels, Group group, Team& team, int max_tokens, int max_outputs, int cache_blocks, int spread);

  // Rows of `table` hold the token ids (or positions) from `first` on; others give zeros.
  void embed(Matrix table, int first, bool by_position, float scale, Rows out);
  void embed_adapted(Matrix table, MatrixChanges changes, int first, bool by_position, float scale, Rows out);
  void linear(Rows x, Projection projection, Rows out);
  void linears(Rows x, std::vector<Projection> projections, Rows out);  // side by side: whole panels, and no gates
  // A row of `inner` has room for the padded inner units of each of a token's experts.
  void experts(Rows x, Rows router_logits, std::vector<Expert> experts, Routing routing, Rows inner, Rows out);
  void angles(Rotary rotary, Rows out);  // each token's cosines, then its sines
  void attend(Rows qkv, Rows angles, Attention attention, Rows out);
  // Attends to the slots that `rank` keeps. A row of `log_masses` is [ranks][heads]: this rank's part gets the log of
  // the sum of exp(score), and the others zeros. Where a token sees nothing, that is -infinity and its result 0.
  void attend_kept(Rows qkv, Rows angles, Attention attention, int rank, Rows log_masses, Rows out);
  // Given every rank's `log_masses`, scales this one's results so that the ranks' add up to the whole.
  void weigh_kept(Rows log_masses, int rank, std::vector<float> sinks, Rows mixed);
  void convolve(Rows x, Filters filters, State state, Rows out);  // the first columns of x
  // `matrix` has the outputs of each head in turn, and each takes its own columns of x. Other columns of `out` stay.
  void project_heads(Rows x, HeadColumns from, Matrix matrix, int heads, HeadColumns to, Rows out);
  // Fills the cache. Puts the rotated columns of this rank's `heads` in `absorbed`, and zeros for the other heads.
  void store_latent(Rows queries, Rows latent, Rows key, Rows angles, LatentAttention attention, int first_head,
                    int heads, Rows absorbed);
  // To the slots that this rank keeps, or to those of a selection. `log_masses` is as in `attend_kept`.
  void attend_latent(Rows absorbed, std::optional<Rows> selection, LatentAttention attention, Rows log_masses,
                     Rows mixed);
  // Selects among the slots that this rank keeps. Their scores go to its part of `best_scores`, among zeros.
  void select_kept(Rows queries, Rows key, Rows weights, Rows angles, LatentAttention indexer, Rows best_scores,
                   Rows selection);
  void keep_best(Rows best_scores, int rank, Rows selection);  // given the scores of all the ranks
  void recur(Rows qkv, Rows steps, Recurrence recurrence, Rows gates, Rows out);  // `gates` has two for each head
  void place(Rows x, std::vector<Move> moves, Rows out);  // among zeros
  void norm(Rows x, Norm norm, Rows out);
  void group_norm(Rows x, GroupNorm norm, Rows out);
  void group_squares(Rows x, GroupNorm norm, Rows sums);
  void split_group_norm(Rows x, Rows sums, GroupNorm norm, Rows out);  // with the sums of all the ranks
  void add(Rows a, Rows b, Rows out);
  void scale(Rows x, float factor, Rows out);
  void multiply(Rows x, Rows gate, Activation activation, Rows out);  // a gate of width 1 applies to the whole row
  void join(Rows a, Rows b, Rows out);
  void reduce(Rows x);
  void keep_outputs(Rows x, Rows out);
  void capture(Rows x);

  // `spans` has equally many for each token: the positions that it attends to. With none, it attends to all.
  // With `capturing`, returns what each capture saw, as [outputs, width].
  std::vector<std::vector<float>> run(std::vector<Chunk> chunks, std::vector<Span> spans, bool capturing);

  // For a model's own code, which asks for one operation at a time (program_eager.cpp).
  void begin_step(std::vector<Chunk> chunks, std::vector<Span> spans);
  void flush();  // runs the operations that were added, and forgets them
  Routine take();
  void play(Routine& routine);
  void look_up(Matrix table, const int64_t* ids, Rows out);  // ids outside the table give zeros
  void dequantize(Matrix matrix, int first_panel, Rows out);  // a row for each input, a column for each output
  // The stack must outlive the operation. Choices outside it give zeros.
  void linear_chosen(Rows x, const MatrixStack& stack, const int64_t* choices, Rows out);
  void all_reduce(float* values, size_t count);
  void elementwise(Arithmetic arithmetic, std::vector<int64_t> shape, Strided a, Strided b, Strided out);
  void activate(Rows x, Activation activation);  // in place
  void mean(const float* x, int rows, int width, float* out);

 private:
  struct Token {
    int id;
    const Chunk* chunk;
    Sight sight;
    std::array<int, 3> coordinates;
  };
  struct Mixture;
  class AttentionStep;

  int count(const Rows& rows) const {
    return rows.count >= 0 ? rows.count : int(rows.outputs_only ? output_rows_.size() : tokens_.size());
  }
  int token_in(const Rows& rows, int row) const { return rows.outputs_only ? output_rows_[row] : row; }
  int block_tokens() const { return kPanel * spread_; }
  Span share(int items, int member) const;

  // `operands` are the other activations that it reads or writes.
  void add_row_wise(Rows rows, std::vector<Rows> operands, Operation::RowWise body);
  template <class Body>
  void for_each_row(Rows rows, std::vector<Rows> operands, Body body);
  bool can_join(const Operation& earlier, const Operation& later) const;
  void add_eager(int rows, size_t items, std::function<void(Span rows)> body);
  bool is_for_one(const Operation& operation) const { return !operation.for_team && count(operation.rows) <= 1; }
  void perform(const Operation& operation, int member);
  void walk();

  void add_fallible_all_reduce(float* values, std::function<size_t()> count);
  void project_and_send(int member, Rows x, const Projection& projection, Rows out);
  int lanes(int member);

  void check_blocks(const Chunk& chunk) const;
  void add_tokens(const Chunk& chunk);
  void deal_spans();
  void check_reads(const Chunk& chunk, const Token* tokens) const;
  void copy_block(int from, int to);

  void reserve_packed(const Matrix& matrix, int slot);
  void reserve_for(const Projection& projection);
  const float* pack(int member, Rows x, int rows, const Matrix& matrix, int slot);
  void project(int member, Rows x, int rows, const Projection& projection, Rows out);
  Lookahead first_reads(const Matrix& matrix, int member) const;
  int panels_at_once(const Matrix& matrix, int rows) const;
  void project_panels(int member, const float* packed, const float* for_gate, int rows, const Projection& projection,
                      Span panels, Rows out);

  void sort_adapted_rows();
  void reserve_for(const LowRank& term);
  void place_terms(const Matrix& matrix, MatrixChanges& changes, LowRanks& terms);
  void shrink(int member, Rows x, const LowRanks& terms);  // all the members call it, before any `apply_changes`
  void expand(int member, const LowRank& term, const float* const* sources, int rows, Span outputs, float* const* targets);
  void apply_changes(int member, const MatrixChanges& changes, bool outputs_only, Span outputs, float* y, size_t y_stride);

  void pack_tiles(const float* const* sources, int count, const Matrix& matrix, Span rows, float* packed) const;
  template <class Body>
  void for_own_panels(int member, int panels, Body body);
  void experts_up(int member, const Mixture& mixture);
  void experts_down(int member, const Mixture& mixture);

  void add_state(const State& state);
  void place_segments();

  void add_cache(const CacheHead& first_head, int table, int window);
  void add_cache(const Attention& attention);
  void add_attention(Rows qkv, Rows angles, Attention attention, Spread spread, std::optional<Rows> log_masses, Rows out);

  LatentScratch& latent_scratch();
  void add_cache(const LatentAttention& attention);
  void store_if_kept(int row, const LatentAttention& attention, int kind, const float* vector);
  void list_latent_tiles(int member, const LatentAttention& attention, const std::optional<Rows>& selection);

  void scan_heads(int member, Rows qkv, Rows gates, const Recurrence& recurrence, Rows out);

  const Kernels& kernels_;
  const Group group_;
  Team& team_;
  const int max_tokens_, max_outputs_, cache_blocks_, spread_;
  std::vector<Operation> operations_;
  std::vector<Matrix> matrices_;  // of the linears, in order
  struct {
    const float* out = nullptr;
    size_t operations = 0;  // up to and including it
    std::shared_ptr<bool> is_sent;
  } last_linear_;
  std::vector<CacheHead> caches_;  // each one's first head, where its blocks begin
  std::vector<int> widest_windows_;  // by block table; 0 where no layer reads it
  std::optional<int> state_slots_;   // if any operation is recurrent
  std::vector<int> capture_widths_;

  // The step being run.
  std::vector<Chunk> chunks_;
  std::vector<Span> spans_;
  std::vector<Token> tokens_;
  std::vector<int> output_rows_;
  AdaptedRows adapted_[2];       // of all the tokens, and of the outputs
  std::vector<Choice> choices_;  // of a layer's experts, by row
  bool capturing_ = false;
  std::vector<std::vector<float>> captured_;
  std::exception_ptr failure_;  // of an all-reduce
  // How many operations to run. Unlike a flag, it cannot stop a late member before the one that failed.
  std::atomic<size_t> stop_{0};

  struct alignas(128) MemberScratch {
    Scratch packed[2], gate, scores, strip;
    Scratch part_results;  // of a tile of queries, for each part of its context
    Scratch rows;  // of one expert: its weighted inputs, or some of its outputs
    Scratch low_rank_inputs, low_rank_outputs;
    uint32_t awaited_shrinks = 0;
    Dispatch dispatch;
    TileView view;
    Lookahead lookahead;
  };
  Scratch packed_[2];  // the second for a gate or a neighbour that wants its inputs otherwise
  std::vector<MemberScratch> scratch_;
  Scratch part_results_;  // of the tiles whose parts go to several members
  struct alignas(128) Tally {
    std::atomic<int> count{0};
  };
  std::deque<Tally> parts_done_;  // by the first row of such a tile
  std::shared_ptr<LatentScratch> latent_;
  Scratch shrunk_;  // a(x) of an operation's terms, in the order of AdaptedRows
  int shrunk_width_ = 0;
  Tally shrinkers_;  // the members that have done their share of it
  Counter shrinks_;  // how often all have
};

template <class Body>
void Program::for_each_row(Rows rows, std::vector<Rows> operands, Body body) {
  add_row_wise(rows, std::move(operands), [body](int, Span own) {
    for (int row = own.first; row < own.last; ++row) body(row);
  });
}

}  // namespace shardwise
