#include "index/reuse_model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

namespace pdxfer {
namespace {

// The history has several times the cache's pages, and even for a small cache enough to see a
// conversation come back. A key may be in any of a few neighbouring entries.
constexpr int64_t kHistoryForEachPage = 8, kLeastHistory = 1 << 16;
constexpr int kNeighbours = 4;
constexpr int kSamplesInTick = 4;
constexpr uint32_t kTicksBetweenEstimates = 1024;
// An estimate leans on a broader one until it rests on the hits of about this many requests.
constexpr float kRequestsToConvince = 10;
// In a cache with room for only this many hits, a page goes before the oldest at half its worth.
constexpr float kFewHits = 12;
// Pages younger than this part of the cache are kept, since a save or a prefetch has a purpose.
constexpr uint32_t kYoungestPart = 32;

size_t history_for(int64_t pages) { return std::max(pages * kHistoryForEachPage, kLeastHistory); }

int doublings(uint64_t count) { return int(std::bit_width(count)) - 1; }

// Group 0 is for pages that no load or save has used yet. A new prompt's last page has a group to
// itself, since the next prompt often goes on differently from inside it.
constexpr uint8_t kLastPageGroup = 1, kFirstPromptGroup = 2;
constexpr int kRequestLevels = 5, kLengthLevels = 6;
static_assert(kFirstPromptGroup + kRequestLevels * kLengthLevels == ReuseModel::kGroups);

// The other pages of a prompt share a group, so that they are evicted from its end. It is chosen by
// how often the prompt's body has been asked for, and by how many pages this request added.
uint8_t group_of(int requests, size_t new_pages) {
  const int often = requests <= 3 ? std::max(requests - 1, 0) : doublings(requests - 1) + 2;
  const int length = doublings(new_pages | 1) / 2;
  return uint8_t(kFirstPromptGroup + kLengthLevels * std::min(often, kRequestLevels - 1) +
                 std::min(length, kLengthLevels - 1));
}

}  // namespace

size_t ReuseModel::bytes_for(int64_t pages) {
  return sizeof(State) + history_for(pages) * sizeof(Seen);
}

ReuseModel::ReuseModel(void* memory, int64_t pages)
    : state_(static_cast<State*>(memory)),
      history_(reinterpret_cast<Seen*>(state_ + 1), history_for(pages)),
      pages_(uint32_t(pages)) {}

void ReuseModel::tick() {
  for (int i = 0; i < kSamplesInTick; ++i) {
    state_->sampled = uint32_t((state_->sampled + size_t{1}) % history_.size());
    if (const Seen& seen = history_[state_->sampled]; seen.tag) {
      // Each sample stands for all the entries that this tick did not look at.
      state_->waiting[seen.group][age_step(now() - seen.used_at)] +=
          float(history_.size()) / kSamplesInTick;
    }
  }
  if (++state_->now % kTicksBetweenEstimates == 0) estimate();
}

void ReuseModel::note_use(std::span<const Key> keys, bool is_load, std::span<uint8_t> groups) {
  size_t new_pages = 0, hit_pages = 0;
  int body_requests = 1;
  std::vector<Seen*> entries;
  for (size_t i = 0; i < keys.size(); ++i) {
    Seen& seen = entry_for(keys[i]);
    entries.push_back(&seen);
    // The save that follows a load belongs to the same request.
    if (is_load || !seen.was_loaded) {
      if (seen.requests) ++state_->hits[seen.group][age_step(now() - seen.used_at)];
      hit_pages += seen.requests > 0;
      seen.requests += seen.requests < UINT8_MAX;
    }
    new_pages += seen.requests <= 1;
    // The very first pages say little, since most prompts have the same.
    if (i == keys.size() / 4) body_requests = seen.requests;
    seen.used_at = now();
    seen.was_loaded = is_load;
  }
  state_->hit_pages += float(hit_pages);
  state_->hit_requests += hit_pages > 0;
  std::ranges::fill(groups, group_of(body_requests, new_pages));
  if (new_pages) groups.back() = kLastPageGroup;
  for (size_t i = 0; i < keys.size(); ++i) entries[i]->group = groups[i];
}

float ReuseModel::worth(int group, uint32_t age) const {
  return age < pages_ / kYoungestPart ? INFINITY : state_->worth[group][age_step(age)];
}

// A cache with room for few hits has little to choose from, and a wrong choice costs it much.
float ReuseModel::clearly_less() const {
  return float(pages_) / (float(pages_) + kFewHits * pages_in_hit());
}

float ReuseModel::pages_in_hit() const {
  return (state_->hit_pages + 1) / (state_->hit_requests + 1);
}

// Step 0 has the ages below 64, and after that there are two steps to each doubling.
int ReuseModel::age_step(uint32_t age) {
  if (age < 64) return 0;
  const int power = doublings(age);
  return std::min(2 * (power - 6) + int(age >> (power - 1) & 1) + 1, kAges - 1);
}

// A key that is not in the history takes the place of its oldest neighbour.
ReuseModel::Seen& ReuseModel::entry_for(const Key& key) {
  uint64_t place;
  uint32_t tag;
  std::memcpy(&place, key.data(), sizeof place);
  std::memcpy(&tag, key.data() + sizeof place, sizeof tag);
  tag |= 1;
  const auto near = history_.subspan(place % (history_.size() - kNeighbours), kNeighbours);
  if (auto found = std::ranges::find(near, tag, &Seen::tag); found != near.end()) return *found;
  const auto age = [&](const Seen& seen) { return seen.tag ? now() - seen.used_at : UINT32_MAX; };
  return *std::ranges::max_element(near, {}, age) = Seen{tag, now(), 0, 0, 0};
}

void ReuseModel::estimate() {
  std::array<float, kAges> ticks_in_step, usual_rate;
  for (int step = 0; step < kAges; ++step) {
    ticks_in_step[step] = step ? std::ldexp(32.f, (step - 1) / 2) : 64;
    float hits = 0, waiting = 0;
    for (int group = 0; group < kGroups; ++group) {
      hits += state_->hits[group][step];
      waiting += state_->waiting[group][step];
    }
    // With no evidence, an older page is the less likely one, as least-recently-used has it.
    usual_rate[step] = (hits + 1) / (waiting + 16 * ticks_in_step[step]);
  }
  // Counts fade to a third while the history fills once, so that old habits are forgotten.
  const float kept = 1 - kTicksBetweenEstimates / float(history_.size());
  // The pages of a request hit together, so they are one piece of evidence, however many they are.
  const float convincing = kRequestsToConvince * pages_in_hit();
  state_->hit_pages *= kept;
  state_->hit_requests *= kept;
  for (int group = 0; group < kGroups; ++group) {
    auto &hits = state_->hits[group], &waiting = state_->waiting[group];
    // The broader estimate is the usual rate at an age, times how this group compares at all ages.
    // Step 0 is left out of that, since pages that nearly every prompt has would swamp it.
    float all_hits = convincing, usual_hits = convincing;
    for (int step = 1; step < kAges; ++step) {
      all_hits += hits[step];
      usual_hits += waiting[step] * usual_rate[step];
    }
    std::array<float, kAges> rate, chance;
    for (int step = 0; step < kAges; ++step) {
      rate[step] = (hits[step] + convincing) /
                   (waiting[step] + convincing / (usual_rate[step] * all_hits / usual_hits));
      chance[step] = -std::expm1(-rate[step] * ticks_in_step[step]);
      hits[step] *= kept;
      waiting[step] *= kept;
    }
    // A page that is kept from one step to a later one brings `gain` hits for `cost` time. It is
    // worth the best such ratio, since it can be evicted whenever that stops paying.
    for (int first = 0; first < kAges; ++first) {
      float still_waits = 1, gain = 0, cost = 0, best = 0;
      for (int step = first; step < kAges && still_waits > 0.01f; ++step) {
        gain += still_waits * chance[step];
        cost += still_waits * chance[step] / rate[step];
        still_waits *= 1 - chance[step];
        best = std::max(best, gain / cost);
      }
      state_->worth[group][first] = best;
    }
  }
}

}  // namespace pdxfer
