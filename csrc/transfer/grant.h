// One request on decode's end of a link: what may be written, and what has landed.
#pragma once

#include "transfer/frame.h"
#include "transfer/notice.h"

namespace pdxfer {

class Grant {
 public:
  Grant(const Route& route, Extent what)
      : extent(std::move(what)),
        landed_at(route.layers()),
        next_row_(extent.piece_starts(route)),
        pieces_left_(route.layers()),
        watched_(route.layers()) {
    for (size_t piece = 0; piece < next_row_.size(); ++piece) {
      if (next_row_[piece] >= extent.end(route.pieces[piece])) continue;
      layers_left_ += !pieces_left_[route.pieces[piece].layer]++;
    }
  }

  // Checks a parsed notice against the grant, and lays out its frame. Each piece must go on where
  // it left off, so nothing is counted twice and nothing strays from the grant. `scatters` gets the
  // copies that empty the slot.
  void admit(const Notice& notice, const Route& route, Frame& frame, PlanList& scatters) {
    for (const Entry& entry : notice.entries) {
      const Piece& piece = route.pieces[entry.piece];
      require(entry.start == next_row_[entry.piece], "a notice jumps to row", entry.start);
      require(entry.end <= extent.end(piece), "a notice leaves the grant, at row", entry.end);
      next_row_[entry.piece] = entry.end;
      if (entry.lane != Lane::packed) continue;
      const TensorCopy& copy = piece.copy;
      const BlockTable blocks = extent.dst_table(route, piece);
      if (const auto staged = frame.add(copy, copy.dst, blocks, entry.start, entry.end)) {
        scatters.add({staged->view, copy.dst, copy.heads, copy.row_bytes}, staged->table, blocks,
                     entry.start, entry.end);
      }
    }
  }

  // Counts an admitted entry whose bytes are in place. Returns whether Python wants to know.
  bool land(const Entry& entry, const Piece& piece) {
    bytes[size_t(entry.lane)] += (entry.end - entry.start) * piece.copy.token_bytes();
    if (entry.end < extent.end(piece)) return false;
    landed_at[piece.layer] = now();
    if (--pieces_left_[piece.layer]) return false;
    return !--layers_left_ || watched_[piece.layer];
  }

  // From any thread. If this returns false, an event follows when the layer lands.
  bool watch(size_t layer) {
    if (layer >= watched_.size()) return true;
    watched_[layer] = true;
    return !pieces_left_[layer];
  }

  bool is_complete() const { return !layers_left_; }

  const Extent extent;
  LaneBytes bytes{};
  LayerTimes landed_at;

 private:
  std::vector<int64_t> next_row_;              // by piece
  std::vector<std::atomic<int>> pieces_left_;  // by layer
  std::vector<std::atomic<bool>> watched_;     // by layer: whether Python waits for it
  std::atomic<int> layers_left_ = 0;
};

}  // namespace pdxfer
