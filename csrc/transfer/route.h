// What one prefill rank owes one decode rank, and the staging ring between them.
//
// The engine counts rows, as decode stores them. In most tables a row is a token. The copy plans
// of plan.h call that axis "token" whatever it holds.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <vector>

#include "executor.h"

namespace pdxfer {

// How bytes reach decode's pool: prefill's executor writes memory that it has mapped, the network
// card puts each run in place, or runs are packed into a ring that decode empties.
enum class Lane : uint32_t { mapped, put, packed };
constexpr size_t kLanes = 3;

// How the rows of one of prefill's block tables become rows of one of decode's. A state is a table
// of one block, which has all the state's rows. See RouteTable in wire/routes.py.
struct RouteTable {
  int64_t src_table = 0;  // its number in a Source
  int64_t src_block_rows = 1, dst_block_rows = 1;
  int64_t ratio = 1;      // the tokens in one row
  bool opaque = false;    // a block cannot be read until all its rows are written
  bool is_state = false;  // each token overwrites it, so it cannot be read until the last
  // Under context parallelism, decode's ranks take `interleave` of prefill's rows each, in turn.
  int64_t dcp_rank = 0, dcp_size = 1, interleave = 1;

  // How many of decode's rows are final, when prefill has computed `tokens` and more will follow.
  int64_t rows_ready(int64_t tokens) const {
    if (is_state) return 0;
    const int64_t all = tokens / ratio, round = interleave * dcp_size;
    const int64_t rows = all / round * interleave +
                         std::clamp<int64_t>(all % round - dcp_rank * interleave, 0, interleave);
    return opaque ? rows - rows % dst_block_rows : rows;
  }

  int64_t src_row(int64_t dst_row) const {
    return (dst_row / interleave * dcp_size + dcp_rank) * interleave + dst_row % interleave;
  }
};

// Some heads of one tensor of one layer.
struct Piece {
  TensorCopy copy;  // the destination is an address in decode's process
  int64_t layer;
  int64_t table;  // its number in the route
  int64_t kind;   // pieces of one kind differ only in their addresses, and take the same lane
  int64_t src_region, dst_region;
};

// Decode's end knows only the destinations.
struct Route {
  std::vector<Piece> pieces;  // in the order of their layers
  std::vector<RouteTable> tables;

  size_t layers() const { return pieces.empty() ? 0 : pieces.back().layer + 1; }
};

// Rows [start, end) of one table, and decode's blocks for them, from row 0 on.
struct Span {
  std::vector<int64_t> dst_ids;
  int64_t start, end;
};

// The part of one request that crosses a route. Its ids have been checked against decode's pool.
struct Extent {
  uint64_t leg;
  std::vector<Span> spans;  // by table of the route

  int64_t end(const Piece& piece) const { return spans[piece.table].end; }

  BlockTable dst_table(const Route& route, const Piece& piece) const {
    return {spans[piece.table].dst_ids.data(), route.tables[piece.table].dst_block_rows};
  }

  // The first row of each piece.
  std::vector<int64_t> piece_starts(const Route& route) const {
    std::vector<int64_t> found;
    found.reserve(route.pieces.size());
    for (const Piece& piece : route.pieces) found.push_back(spans.at(piece.table).start);
    return found;
  }
};

// Equal slots in decode's memory, which the packed lane fills in turn.
struct Ring {
  int64_t slots, slot_bytes;
};

// Rows [start, end) of a piece, laid out without gaps at some address.
struct Dense {
  View view;
  BlockTable table;

  Dense(const TensorCopy& copy, int64_t start, int64_t end, uint64_t address, bool head_major)
      : view{address, 0, head_major ? copy.row_bytes : copy.token_bytes(),
             head_major ? (end - start) * copy.row_bytes : copy.row_bytes},
        table{nullptr, end - start, start} {}

  // In a slot, the order is that of decode's pool, which keeps its runs long.
  static Dense in_slot(const TensorCopy& copy, int64_t start, int64_t end, uint64_t address) {
    return {copy, start, end, address, copy.dst.is_head_major()};
  }

  // Each one starts on a cache line.
  static int64_t slot_bytes(const TensorCopy& copy, int64_t rows) {
    return (rows * copy.token_bytes() + 63) / 64 * 64;
  }
};

// Plans of one tensor each, with room for the tensors that they borrow.
class PlanList {
 public:
  void add(const TensorCopy& copy, BlockTable src, BlockTable dst, int64_t start, int64_t end,
           SumRequest sum = {}) {
    tensors_.push_back(copy);
    plans_.push_back({{}, src, dst, start, end, sum});
  }

  // Moves another list's plans to the end of this one.
  void take(PlanList& other) {
    tensors_.insert(tensors_.end(), other.tensors_.begin(), other.tensors_.end());
    plans_.insert(plans_.end(), other.plans_.begin(), other.plans_.end());
    other.clear();
  }

  // Empties the list. Returns 0 if there was nothing to copy.
  Executor::Ticket submit(Executor& executor, Reuse reuse) {
    const Executor::Ticket ticket = plans_.empty() ? 0 : executor.submit(whole_plans(), reuse);
    clear();
    return ticket;
  }

  // Empties the list too, but only sums its rows.
  void sum(Executor& executor) {
    if (!plans_.empty()) executor.sum(whole_plans());
    clear();
  }

 private:
  std::span<const CopyPlan> whole_plans() {
    for (size_t i = 0; i < plans_.size(); ++i) plans_[i].tensors = {&tensors_[i], 1};
    return plans_;
  }

  void clear() {
    tensors_.clear();
    plans_.clear();
  }

  std::vector<TensorCopy> tensors_;
  std::vector<CopyPlan> plans_;
};

// The engine's thread writes these while Python reads them.
using LaneBytes = std::array<std::atomic<int64_t>, kLanes>;
using LayerTimes = std::vector<std::atomic<double>>;

// The clock of Python's time.monotonic().
inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace pdxfer
