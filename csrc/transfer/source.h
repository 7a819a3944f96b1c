// A request on prefill's side, shared by the links to all its decode ranks.
#pragma once

#include <map>
#include <mutex>
#include <numeric>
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

  // `id_counts` says how many ids each block table has room for.
  Source(std::span<const size_t> id_counts, size_t layers, int64_t tokens)
      : tokens_(tokens), layers_(layers) {
    for (size_t count : id_counts) ids_.emplace_back(count);
  }

  int64_t tokens() const { return tokens_; }

  // Ids are set before their tokens are given, and never move.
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

  // What became ready, in the order in which it did. Each link reads this at its own pace.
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
    log_.push_back(ready);
  }

  const int64_t tokens_;
  std::vector<std::vector<int64_t>> ids_;
  std::mutex mutex_;
  std::vector<Progress> layers_;
  std::vector<Ready> log_;
  std::atomic<bool> awaited_ = false;
};

// Prefill's side of a copy of a piece's rows, addressed by decode's row numbers.
class SourceRows {
 public:
  SourceRows(const Source& source, const RouteTable& table, const View& view, int64_t start,
             int64_t end)
      : view_(view), blocks_{source.ids(table.src_table), table.src_block_rows} {
    if (table.dcp_size > 1) pick_rows(table, start, end);
  }

  SourceRows(const SourceRows&) = delete;

  const View& view() const { return view_; }
  BlockTable blocks() const { return blocks_; }

 private:
  // A context-parallel rank takes stretches of rows from within prefill's blocks. Each stretch is
  // described as a small block whose id is its offset, so that no executor needs another case.
  void pick_rows(const RouteTable& table, int64_t start, int64_t end) {
    const int64_t rows = std::gcd(table.interleave, table.src_block_rows);
    const int64_t first = start - start % rows;
    const int64_t unit = std::gcd(view_.block_stride, view_.token_stride);
    offsets_.reserve((end - first) / rows + 1);
    for (int64_t row = first; row < end; row += rows) {
      offsets_.push_back(
          (detail::Cursor(blocks_, table.src_row(row)).address(view_) - view_.address) / unit);
    }
    view_.block_stride = unit;
    blocks_ = {offsets_.data(), rows, first};
  }

  View view_;
  BlockTable blocks_;
  std::vector<int64_t> offsets_;
};

}  // namespace pdxfer
