// A request on prefill's side, shared by the links to all its decode ranks.
#pragma once

#include <map>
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

  // Opaque blocks cannot be cut by token, so they are passed on whole.
  Source(size_t tables, size_t layers, int64_t tokens, int64_t block_size, bool opaque)
      : tokens_(tokens),
        grain_(opaque ? block_size : 1),
        ids_(tables, std::vector<int64_t>((tokens + block_size - 1) / block_size)),
        layers_(layers) {}

  // Ids are set once, before their tokens are given, and never move.
  void set_ids(size_t table, size_t first, std::span<const int64_t> ids) {
    if (first + ids.size() > ids_.at(table).size()) throw std::out_of_range("too many block ids");
    std::copy(ids.begin(), ids.end(), ids_[table].begin() + first);
  }
  const int64_t* ids(size_t table) const { return ids_[table].data(); }

  // Takes a layer's ranges in any order, and passes them on in the order of their tokens. Returns
  // false, with nothing changed, if some of these tokens were given before.
  bool give(size_t layer, int64_t start, int64_t end, uint64_t event) {
    std::lock_guard lock(mutex_);
    Progress& progress = layers_.at(layer);
    auto& early = progress.early;
    const auto after = early.lower_bound(end);
    if (progress.complete || start < progress.reached ||
        (after != early.begin() && start < std::prev(after)->second.end)) {
      return false;
    }
    const Ready ready{int64_t(layer), end, event};
    if (start == progress.reached) {
      pass_on(ready);
    } else if (start < end) {
      early[start] = ready;
    }
    for (; !early.empty() && early.begin()->first == progress.reached; early.erase(early.begin())) {
      pass_on(early.begin()->second);
    }
    return true;
  }

  // Whether a reader has run dry since the last call, and needs waking. Before a grant none has.
  bool take_awaited() { return awaited_.exchange(false); }

  // By layer, the tokens from the first on that have been given.
  std::vector<int64_t> reached() {
    std::lock_guard lock(mutex_);
    std::vector<int64_t> found;
    for (const Progress& progress : layers_) found.push_back(progress.reached);
    return found;
  }

  std::optional<Ready> at(size_t index) {
    std::lock_guard lock(mutex_);
    if (index < log_.size()) return log_[index];
    awaited_ = true;
    return std::nullopt;
  }

 private:
  struct Progress {
    int64_t reached = 0;
    bool complete = false;
    std::map<int64_t, Ready> early;  // ranges that came before their turn, by first token
  };

  void pass_on(Ready ready) {
    Progress& progress = layers_[ready.layer];
    progress.reached = ready.end;
    progress.complete = ready.end == tokens_;
    if (progress.complete) ready.end += grain_ - 1;
    ready.end -= ready.end % grain_;
    log_.push_back(ready);
  }

  const int64_t tokens_, grain_;
  std::vector<std::vector<int64_t>> ids_;
  std::mutex mutex_;
  std::vector<Progress> layers_;
  std::vector<Ready> log_;
  std::atomic<bool> awaited_ = false;
};

}  // namespace pdxfer
