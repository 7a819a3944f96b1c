// Sums rows of a pool, so that the two ends of a link get the same number for the same bytes,
// whatever their layouts, block sizes and devices.
#pragma once

#include "transfer/route.h"

namespace pdxfer {

// What the two ends have agreed on. `legacy` is for a peer that does not know XXH3.
enum class SumKind { none, legacy, xxh3 };

// Rows [start, end) of a piece, and where they lie in this end's pool.
struct PoolRows {
  const Piece& piece;
  View view;
  BlockTable blocks;
  int64_t start, end;
};

// Each `result` and list of block ids must stay in place until the sum has been made.
class Checksummer {
 public:
  // `scratch` is host memory that the executor can write, for rows that cannot be summed in place.
  Checksummer(SumKind kind, const Route& route, const Ring& ring, Executor& executor,
              std::span<char> scratch)
      : kind_(kind), route_(route), ring_(ring), executor_(executor), scratch_(scratch) {}

  bool is_on() const { return kind_ != SumKind::none; }

  // Sets `result` by the time that finish() returns. It is 0 when checksums are off.
  void add(uint64_t& result, const PoolRows& rows);
  void finish();

  // For rows that the executor is about to copy. Returns what the plan of that copy should ask for,
  // so that `result` is set by the time that the plan has been submitted.
  SumRequest with_copy(uint64_t& result, const PoolRows& rows);

 private:
  bool sums_in_place() const { return kind_ == SumKind::xxh3 && executor_.can_sum(); }
  SumRequest request(uint64_t* result, const Piece& piece) const;
  uint64_t sum_in_scratch(const PoolRows& rows);
  uint64_t xxh3_in_scratch(const PoolRows& rows);
  uint64_t legacy_in_scratch(const PoolRows& rows);
  void gather(const PoolRows& rows, const Dense& dense, int64_t start, int64_t end);

  const SumKind kind_;
  const Route& route_;
  const Ring ring_;
  Executor& executor_;
  const std::span<char> scratch_;
  PlanList gathers_, in_place_;
};

}  // namespace pdxfer
