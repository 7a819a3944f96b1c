#include "transfer/checksum.h"

#include <bit>
#include <cstring>
#include <thread>

namespace pdxfer {
namespace {

// For a given word this is a bijection of the state, and the reverse, so a change to any one word
// always changes the result. It guards against accidents, not against a forger.
uint64_t mix(uint64_t state, uint64_t word) {
  return std::rotl((state ^ word) * 0x9e3779b97f4a7c15, 29);
}

uint64_t digest(uint64_t state, const char* bytes, int64_t size) {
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

uint64_t Checksummer::sum(const TensorCopy& copy, const View& view, const BlockTable& table,
                          int64_t start, int64_t end) {
  uint64_t state = 0;
  const int64_t step = scratch_bytes_ / copy.token_bytes();
  for (int64_t from = start; scratch_ && from < end; from += step) {
    const int64_t to = std::min(from + step, end);
    const Dense dense(copy, from, to, scratch_, false);
    gather_.add({view, dense.view, copy.heads, copy.row_bytes}, table, dense.table, from, to);
    const Executor::Ticket ticket = gather_.submit(executor_, Reuse::soon);
    while (executor_.finished() < ticket) std::this_thread::yield();
    state = digest(state, reinterpret_cast<char*>(scratch_), (to - from) * copy.token_bytes());
  }
  return state;
}

}  // namespace pdxfer
