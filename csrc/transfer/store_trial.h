// Picks the stores that fill a ring which another process on this host reads.
#pragma once

#include <limits>

#include "executor.h"

namespace pdxfer {

// Cached stores are a little faster if the two cores share a cache, and half as fast if they do
// not. Threads move, and a virtual machine hides its caches, so both kinds are timed now and then.
class StoreTrial {
 public:
  // Cached stores show their real cost only after a lap of the ring.
  explicit StoreTrial(int64_t slots) : warm_up_(slots) {}

  Reuse choice() const {
    if (frame_ < warm_up_ + kSamples) return Reuse::soon;
    return frame_ < warm_up_ + 2 * kSamples || streamed_ < cached_ ? Reuse::later : Reuse::soon;
  }

  // Counts a frame that was filled as choice() said.
  void record(double seconds_per_byte) {
    if (frame_ >= warm_up_ && frame_ < warm_up_ + 2 * kSamples) {
      double& best = choice() == Reuse::soon ? cached_ : streamed_;
      best = std::min(best, seconds_per_byte);
    }
    if (++frame_ == kFramesBetweenTrials) *this = StoreTrial(warm_up_);
  }

 private:
  static constexpr int64_t kSamples = 4, kFramesBetweenTrials = 512;
  static constexpr double kUntimed = std::numeric_limits<double>::infinity();

  int64_t warm_up_, frame_ = 0;
  double cached_ = kUntimed, streamed_ = kUntimed;
};

}  // namespace pdxfer
