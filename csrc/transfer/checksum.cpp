#include "transfer/checksum.h"

#include <bit>
#include <cstring>
#include <thread>

#include "row_sum.h"

namespace pdxfer {
namespace {

// The step of the legacy sum. For a given word this is a bijection of the state, and the reverse,
// so a change to any one word always changes the result. It guards against accidents, not against a
// forger.
uint64_t mix(uint64_t state, uint64_t word) {
  return std::rotl((state ^ word) * 0x9e3779b97f4a7c15, 29);
}

uint64_t legacy_digest(uint64_t state, const char* bytes, int64_t size) {
  std::array<uint64_t, 8> lanes{1, 2, 3, 4, 5, 6, 7, 8},
      words;  // independent, to fill the pipeline
  const auto absorb = [&](const char* from, size_t count) {
    std::memcpy(words.data(), from, count);
    for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = mix(lanes[i], words[i]);
  };
  const int64_t tail = size % sizeof words;
  for (int64_t at = 0; at < size - tail; at += sizeof words) absorb(bytes + at, sizeof words);
  words = {};
  absorb(bytes + size - tail, tail);
  for (uint64_t lane : lanes) state = mix(state, lane);
  return state;
}

}  // namespace

void Checksummer::add(uint64_t& result, const PoolRows& rows) {
  if (!sums_in_place()) {
    result = sum_in_scratch(rows);
    return;
  }
  const TensorCopy& copy = rows.piece.copy;
  in_place_.add({rows.view, rows.view, copy.heads, copy.row_bytes}, rows.blocks, rows.blocks,
                rows.start, rows.end, request(&result, rows.piece));
}

void Checksummer::finish() { in_place_.sum(executor_); }

SumRequest Checksummer::with_copy(uint64_t& result, const PoolRows& rows) {
  if (sums_in_place()) return request(&result, rows.piece);
  result = sum_in_scratch(rows);
  return {};
}

SumRequest Checksummer::request(uint64_t* result, const Piece& piece) const {
  return {result, piece.copy.dst.is_head_major(), route_.tables[piece.table].dst_block_rows};
}

uint64_t Checksummer::sum_in_scratch(const PoolRows& rows) {
  if (kind_ == SumKind::none) return 0;
  return kind_ == SumKind::xxh3 ? xxh3_in_scratch(rows) : legacy_in_scratch(rows);
}

// A GPU's rows come to the host as many whole chunks at a time as the scratch holds.
uint64_t Checksummer::xxh3_in_scratch(const PoolRows& rows) {
  const TensorCopy& copy = rows.piece.copy;
  const int64_t chunk = rows_in_chunk(copy);
  const int64_t step = scratch_.size() / (chunk * copy.token_bytes()) * chunk;
  std::vector<Digest> digests;
  for (int64_t from = rows.start; from < rows.end; from += step) {
    const int64_t to = std::min(from + step, rows.end);
    const Dense dense = Dense::in_slot(copy, from, to, uint64_t(scratch_.data()));
    gather(rows, dense, from, to);
    const TensorCopy gathered{dense.view, dense.view, copy.heads, copy.row_bytes};
    CopyPlan plan{{&gathered, 1}, dense.table, dense.table, from, to, request(nullptr, rows.piece)};
    for (; plan.start < to; plan.start += chunk) {
      plan.end = std::min(plan.start + chunk, to);
      Checksum checksum;
      for_each_summed_run(plan, [&](const Run& run) {
        checksum.add(reinterpret_cast<const char*>(run.src), run.bytes);
      });
      digests.push_back(checksum.finish());
    }
  }
  return sum_of_chunks(digests);
}

// This sum depends on the size of its steps, so that must stay what such a peer has.
uint64_t Checksummer::legacy_in_scratch(const PoolRows& rows) {
  const TensorCopy& copy = rows.piece.copy;
  const int64_t step = std::min<int64_t>(scratch_.size(), ring_.slot_bytes) / copy.token_bytes();
  uint64_t state = 0;
  for (int64_t from = rows.start; from < rows.end; from += step) {
    const int64_t to = std::min(from + step, rows.end);
    gather(rows, Dense(copy, from, to, uint64_t(scratch_.data()), false), from, to);
    state = legacy_digest(state, scratch_.data(), (to - from) * copy.token_bytes());
  }
  return state;
}

void Checksummer::gather(const PoolRows& rows, const Dense& dense, int64_t start, int64_t end) {
  const TensorCopy& copy = rows.piece.copy;
  gathers_.add({rows.view, dense.view, copy.heads, copy.row_bytes}, rows.blocks, dense.table, start,
               end);
  const Executor::Ticket ticket = gathers_.submit(executor_, Reuse::soon);
  while (executor_.finished() < ticket) std::this_thread::yield();
}

}  // namespace pdxfer
