// Picks the stores that fill a ring which another process on this host reads.
#pragma once

#include <algorithm>
#include <array>

#include "executor.h"

namespace pdxfer {

// Cached stores are a little faster if the two cores share a cache, and half as fast if they do
// not. Streaming stores cost the same in both cases. Threads move at any time, and a virtual
// machine hides its caches. So each round times a few streamed frames, and then uses cached stores
// for as long as they keep up with those.
class StoreTrial {
 public:
  Reuse choice() const {
    return frame_ < kSamples || lost_frames_ > kMostLostFrames ? Reuse::later : Reuse::soon;
  }

  // Counts a frame that was filled as choice() said.
  void record(double seconds_per_byte) {
    if (frame_ < kSamples) {
      streamed_[frame_] = seconds_per_byte;
      if (frame_ + 1 == kSamples) std::ranges::sort(streamed_);
    } else if (choice() == Reuse::soon) {
      // One frame during which the thread did not run must not decide the round, and earlier gains
      // must not delay the change.
      const double lost = std::min(seconds_per_byte / streamed_[kSamples / 2] - 1, 1.0);
      lost_frames_ = std::max(lost_frames_ + lost, 0.0);
    }
    if (++frame_ == kFramesInRound) *this = {};
  }

 private:
  static constexpr size_t kSamples = 5, kFramesInRound = 256;
  static constexpr double kMostLostFrames = 2.5;

  size_t frame_ = 0;
  std::array<double, kSamples> streamed_{};
  double lost_frames_ =
      0;  // how far cached stores have fallen behind, in the time of streamed frames
};

}  // namespace pdxfer
