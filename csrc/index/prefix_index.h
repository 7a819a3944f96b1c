// Which host page holds which prefix. All of it lives in memory that several processes may map,
// and any of them may be killed at any instruction.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <span>
#include <stdexcept>
#include <vector>

#include "index/reuse_model.h"

namespace pdxfer {

struct IndexBusy : std::runtime_error {
  using runtime_error::runtime_error;
};

// One member's handle on an index. Thread-safe. Every page id that a call returns is held, and so
// safe from eviction, until it is released.
//
// Pages that nobody holds wait in one queue for each of the ReuseModel's groups. Eviction looks at
// the oldest page of each, and takes the one that is worth least. If `learn` is never called there
// is one queue, and eviction takes the least recently used page.
//
// There is no tree. Callers hold whole prefixes, and a release queues the last page first, so
// within a queue a page outlasts those that extend it.
class PrefixIndex {
 public:
  using Ids = std::vector<int64_t>;
  using IdSpan = std::span<const int64_t>;
  static constexpr int kMostMembers = 64;
  static constexpr int kNoFile = -1;
  // The byte of the shared file whose lock guards the index. shared_pool.py uses those before it.
  static constexpr int kLockByte = kMostMembers + 2;

  struct Counts {
    int64_t free, cached, held, evicted;
  };

  // One entry of the journal, from which a reader can follow what the index holds.
  struct Change {
    enum Kind : uint8_t { stored, removed, cleared };
    Key key;
    Kind kind;
  };

  static size_t bytes_for(int64_t pages);

  // With `create`, the memory must be zeroed, and nobody else may be using it yet. Members
  // that share the memory each open one file for themselves, and give it as `lock_fd`. It must stay
  // open for as long as this object lives. An index with one member needs none.
  PrefixIndex(void* memory, int64_t pages, int member, bool create, double timeout, int lock_fd);

  // The pages of the longest run of leading keys.
  Ids match(std::span<const Key> keys);
  // The page of each key, or -1 where it has none.
  Ids match_each(std::span<const Key> keys);
  // 1 for each key that has a page, else 0. It holds nothing, and makes no page newer.
  Ids contains(std::span<const Key> keys);
  // Up to `count` pages to fill, which nobody else can find.
  Ids reserve(int64_t count, bool evict);
  // Names filled pages. Where a key is known already, its page is returned in place of ours.
  Ids publish(IdSpan ids, std::span<const Key> keys, uint32_t uses);
  // Counts a use of each page, and returns how many each had before.
  Ids use(IdSpan ids);
  // Tells the model that a prompt's pages, in order, were loaded or saved.
  void learn(IdSpan ids, bool is_load);
  // The pages that eviction would take first.
  Ids next_to_evict(int64_t count);
  Key key(int64_t id) const { return pages_[id].key; }
  // Adds a hold to pages that this member holds. It takes one more release to end.
  void hold_again(IdSpan ids);
  // Never fails: if the lock cannot be had, the next call that gets it does the work.
  void release(IdSpan ids);
  // As release, but evicts those that nobody else holds.
  void evict(IdSpan ids);
  // Forgets every key, also those of pages that are being filled.
  void clear();
  // Takes back what a dead or departing member held.
  void dismiss(int member);
  uint64_t members();
  Counts counts();
  // The changes after `position`, which starts at 0 and is moved on. A reader that has fallen too
  // far behind gets `cleared`, and then `stored` for every page.
  std::vector<Change> changes(uint64_t& position);
  bool holds(int64_t id) const { return id >= 0 && id < size_ && holds_[id] > 0; }

 private:
  enum class State : uint32_t { free, filling, cached, stale };
  static constexpr int32_t kNone = -1;
  static constexpr int kFreeQueue = ReuseModel::kGroups, kQueues = kFreeQueue + 1;

  struct Page {
    // These fields stay right whenever a member is killed: `state` changes in one store, and
    // becomes `cached` only after the key is written.
    Key key;
    std::atomic<State> state;
    uint32_t uses;
    uint64_t holders;
    uint64_t released_at;
    uint32_t idle_since;  // in the model's time
    uint8_t group;
    // These follow from the others, and are rebuilt after a member has been killed.
    int32_t next_in_bucket, older, newer;
  };

  struct Header {
    std::atomic<bool> changing;  // set while a member has the lock
    uint64_t members, clock;
    std::atomic<uint64_t> changes;  // how many the journal has had
    int64_t evicted;
    int64_t free, cached, idle;  // derived
  };

  class Lock;

  int32_t& bucket(const Key& key);
  int32_t find(const Key& key);
  void insert_key(int32_t id);
  void remove_key(int32_t id, State next);
  int32_t least_valuable();
  void enqueue(int32_t id);
  void dequeue(int32_t id);
  void hold(int32_t id);
  void let_go(int32_t id);
  void record(Change::Kind kind, const Key& key);
  void settle_releases();
  void rebuild();

  const int32_t size_;
  const uint64_t me_;
  const double timeout_;
  const int lock_fd_;
  std::mutex mutex_;
  Header* const header_;
  // Queue q is a ring with pages_[size_ + q], whose `newer` is the queue's oldest page.
  Page* const pages_;
  int32_t* const buckets_;
  ReuseModel model_;
  const std::span<Change> journal_;           // a ring
  std::vector<std::atomic<uint32_t>> holds_;  // this member's, for each page
  std::mutex releases_mutex_;
  Ids releases_;
};

}  // namespace pdxfer
