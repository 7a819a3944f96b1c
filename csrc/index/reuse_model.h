// Learns from a cache's own calls which pages are worth their room.
//
// Pages fall into groups by what was known at their last use: how often their prompt had been
// asked for, and how much of it was new. For each group and age, the model counts the pages that
// were asked for again, and samples how many were waiting. Their ratio is the chance of a hit. It
// also remembers pages that were evicted, so what it learns does not depend on what the cache kept.
//
// Time is counted in pages that entered the cache. Nothing here decides what a hit is, so a process
// that is killed in the middle of a change can at worst spoil an estimate.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace pdxfer {

using Key = std::array<uint8_t, 32>;

// Its state lies in memory that starts zeroed, and that the caller keeps locked.
class ReuseModel {
 public:
  static constexpr int kGroups = 32;

  static size_t bytes_for(int64_t pages);
  ReuseModel(void* memory, int64_t pages);

  uint32_t now() const { return state_->now; }
  // A page has entered the cache.
  void tick();
  // A prompt's pages, in order, were loaded or saved. Sets the group of each.
  void note_use(std::span<const Key> keys, bool is_load, std::span<uint8_t> groups);
  // The hits that a page can be expected to bring for each unit of time that it is kept.
  float worth(int group, uint32_t age) const;
  // Estimates are noisy, so the oldest page goes unless another has under this part of its worth.
  float clearly_less() const;

 private:
  static constexpr int kAges = 48;
  template <class T>
  using ByGroupAndAge = std::array<std::array<T, kAges>, kGroups>;

  struct Seen {
    uint32_t tag;  // bits of the key, or 0 in an empty entry
    uint32_t used_at;
    uint8_t requests, group, was_loaded;
  };

  struct State {
    uint32_t now, sampled;
    float hit_pages, hit_requests;
    ByGroupAndAge<float> hits, waiting, worth;
  };

  static int age_step(uint32_t age);
  Seen& entry_for(const Key& key);
  float pages_in_hit() const;
  void estimate();

  State* const state_;
  const std::span<Seen> history_;
  const uint32_t pages_;
};

}  // namespace pdxfer
