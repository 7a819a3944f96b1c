// What one prefill rank owes one decode rank, and the staging ring between them.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <vector>

#include "executor.h"

namespace pdxfer {

enum class Lane : uint32_t { mapped, put, packed };
constexpr size_t kLanes = 3;

// Some heads of one tensor of one layer. Laid out as one row of a Link's `pieces` in Python.
struct Piece {
  TensorCopy copy;  // the destination is an address in decode's process
  int64_t layer, src_table, dst_table;
  int64_t kind;  // pieces of one kind differ only in their addresses, and take the same lane
  int64_t src_region, dst_region;
};

// Decode's end knows only the destinations.
struct Route {
  std::vector<Piece> pieces;  // in the order of their layers
  int64_t src_block_size, dst_block_size;

  size_t layers() const { return pieces.empty() ? 0 : pieces.back().layer + 1; }
};

// The part of one request that crosses a route. Its ids have been checked against decode's pool.
struct Extent {
  uint64_t transfer;
  std::vector<std::vector<int64_t>> dst_ids;  // by table
  std::vector<int64_t> starts;                // by table: the first token that is sent
  int64_t end;

  BlockTable dst_table(const Route& route, const Piece& piece) const {
    return {dst_ids[piece.dst_table].data(), route.dst_block_size};
  }

  // The first token of each piece.
  std::vector<int64_t> piece_starts(const Route& route) const {
    std::vector<int64_t> found;
    for (const Piece& piece : route.pieces) found.push_back(starts.at(piece.dst_table));
    return found;
  }
};

// Equal slots in decode's memory, which the packed lane fills in turn.
struct Ring {
  int64_t slots, slot_bytes;
};

// Tokens [start, end) of a piece, laid out without gaps at some address.
struct Dense {
  View view;
  BlockTable table;

  Dense(const TensorCopy& copy, int64_t start, int64_t end, uint64_t address, bool head_major)
      : view{address, 0, head_major ? copy.row_bytes : copy.token_bytes(),
             head_major ? (end - start) * copy.row_bytes : copy.row_bytes},
        table{nullptr, end - start, start} {}

  // In a slot, the order is that of decode's pool, which keeps its runs long.
  static Dense in_slot(const TensorCopy& copy, int64_t start, int64_t end, uint64_t address) {
    return {copy, start, end, address, copy.dst.head_stride > copy.dst.token_stride};
  }

  // Each one starts on a cache line.
  static int64_t slot_bytes(const TensorCopy& copy, int64_t tokens) {
    return (tokens * copy.token_bytes() + 63) / 64 * 64;
  }
};

// Plans of one tensor each, with room for the tensors that they borrow.
class PlanList {
 public:
  void add(const TensorCopy& copy, BlockTable src, BlockTable dst, int64_t start, int64_t end) {
    tensors_.push_back(copy);
    plans_.push_back({{}, src, dst, start, end});
  }

  // Empties the list. Returns 0 if there was nothing to copy.
  Executor::Ticket submit(Executor& executor, Reuse reuse) {
    for (size_t i = 0; i < plans_.size(); ++i) plans_[i].tensors = {&tensors_[i], 1};
    const Executor::Ticket ticket = plans_.empty() ? 0 : executor.submit(plans_, reuse);
    tensors_.clear();
    plans_.clear();
    return ticket;
  }

 private:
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
