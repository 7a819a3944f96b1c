// A request on prefill's side, shared by the links to all its decode ranks.
#pragma once

#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "transfer/route.h"

namespace pdxfer {

// The caller's threads add to it and the engine's thread reads it, so that layers flow without the
// GIL and can queue before there is a grant, or even a peer.
class Source {
 public:
  // A layer is computed up to token `end`, once `event` (if not 0) has fired.
  struct Ready {
    int64_t layer, end;
    uint64_t event;
  };

  Source(size_t tables, size_t blocks) : ids_(tables, std::vector<int64_t>(blocks)) {}

  // Ids are set once, before a Ready that needs them, and never move.
  void set_ids(size_t table, size_t first, std::span<const int64_t> ids) {
    if (first + ids.size() > ids_.at(table).size()) throw std::out_of_range("too many block ids");
    std::copy(ids.begin(), ids.end(), ids_[table].begin() + first);
  }
  const int64_t* ids(size_t table) const { return ids_[table].data(); }

  // Returns whether a reader has run dry, and needs waking. Before the first grant none has.
  bool add(const Ready& ready) {
    std::lock_guard lock(mutex_);
    log_.push_back(ready);
    return std::exchange(awaited_, false);
  }

  std::optional<Ready> at(size_t index) {
    std::lock_guard lock(mutex_);
    if (index < log_.size()) return log_[index];
    awaited_ = true;
    return std::nullopt;
  }

 private:
  std::vector<std::vector<int64_t>> ids_;
  std::mutex mutex_;
  std::vector<Ready> log_;
  bool awaited_ = false;
};

}  // namespace pdxfer
