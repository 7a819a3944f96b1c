#include "index/prefix_index.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "index/byte_lock.h"

namespace pdxfer {
namespace {

size_t buckets_for(int64_t pages) { return std::bit_ceil(uint64_t(pages) * 2); }

size_t journal_for(int64_t pages) { return 2 * pages + 64; }

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

}  // namespace

// A mutex keeps this member's threads apart, and a lock on a byte of the file keeps members apart.
//
// A robust mutex in the shared memory would not do. It knows its owner by thread id, and those
// repeat across PID namespaces: when a waiter in one container is killed, the kernel takes it for
// the owner in another, and lets a third process in.
class PrefixIndex::Lock {
 public:
  explicit Lock(PrefixIndex& index) : index_(index), threads_(index.mutex_, std::defer_lock) {
    if (index.lock_fd_ == kNoFile) {
      threads_.lock();
    } else {
      wait_for_other_members();
    }
    // The flag is still set if the last holder died in the middle of a change.
    if (index.header_->changing.exchange(true)) {
      // The journal may lack that change, so its readers must start afresh.
      index.header_->changes += index.journal_.size() + 1;
      index.rebuild();
    }
    index.settle_releases();
  }
  Lock(const Lock&) = delete;
  ~Lock() {
    index_.header_->changing = false;
    if (index_.lock_fd_ != kNoFile) try_lock_byte(index_.lock_fd_, kLockByte, F_UNLCK);
  }

 private:
  // File locks have no timed wait, so this polls, and less often the longer it has waited.
  void wait_for_other_members() {
    for (const auto began = Clock::now();;) {
      threads_.lock();
      if (try_lock_byte(index_.lock_fd_, kLockByte, F_WRLCK)) return;
      threads_.unlock();
      const Seconds waited = Clock::now() - began;
      if (waited.count() > index_.timeout_) {
        throw IndexBusy("Another process has kept the shared host pool locked. Is it stopped?");
      }
      std::this_thread::sleep_for(std::clamp(waited / 16, Seconds(1e-6), Seconds(2e-3)));
    }
  }

  PrefixIndex& index_;
  std::unique_lock<std::mutex> threads_;
};

size_t PrefixIndex::bytes_for(int64_t pages) {
  return sizeof(Header) + (pages + kQueues) * sizeof(Page) + buckets_for(pages) * sizeof(int32_t) +
         ReuseModel::bytes_for(pages) + journal_for(pages) * sizeof(Change);
}

PrefixIndex::PrefixIndex(void* memory, int64_t pages, int member, bool create, double timeout,
                         int lock_fd)
    : size_(int32_t(pages)),
      me_(uint64_t{1} << member),
      timeout_(timeout),
      lock_fd_(lock_fd),
      header_(static_cast<Header*>(memory)),
      pages_(reinterpret_cast<Page*>(header_ + 1)),
      buckets_(reinterpret_cast<int32_t*>(pages_ + pages + kQueues)),
      model_(buckets_ + buckets_for(pages), pages),
      journal_(reinterpret_cast<Change*>(static_cast<char*>(memory) + bytes_for(pages)) -
                   journal_for(pages),
               journal_for(pages)),
      holds_(pages) {
  if (create) rebuild();
  dismiss(member);  // whoever had this number before
  Lock lock(*this);
  header_->members |= me_;
}

PrefixIndex::Ids PrefixIndex::match(std::span<const Key> keys) {
  Ids ids;
  ids.reserve(keys.size());
  Lock lock(*this);
  for (const Key& key : keys) {
    const int32_t id = find(key);
    if (id == kNone) break;
    hold(id);
    ids.push_back(id);
  }
  return ids;
}

PrefixIndex::Ids PrefixIndex::match_each(std::span<const Key> keys) {
  Ids ids;
  Lock lock(*this);
  for (const Key& key : keys) {
    ids.push_back(find(key));
    if (ids.back() != kNone) hold(ids.back());
  }
  return ids;
}

PrefixIndex::Ids PrefixIndex::contains(std::span<const Key> keys) {
  Ids found;
  Lock lock(*this);
  for (const Key& key : keys) found.push_back(find(key) != kNone);
  return found;
}

PrefixIndex::Ids PrefixIndex::reserve(int64_t count, bool evict) {
  Lock lock(*this);
  Ids ids(std::clamp<int64_t>(count, 0, evict ? header_->idle : header_->free));
  for (int64_t& id : ids) {
    id = header_->free ? pages_[size_ + kFreeQueue].newer : least_valuable();
    hold(id);
    if (pages_[id].state == State::cached) {
      remove_key(id, State::filling);
      ++header_->evicted;
    }
    pages_[id].state = State::filling;
  }
  std::ranges::sort(ids);  // neighbouring pages move as one run
  return ids;
}

PrefixIndex::Ids PrefixIndex::publish(IdSpan ids, std::span<const Key> keys, uint32_t uses) {
  Ids published(ids.begin(), ids.end());
  Lock lock(*this);
  for (size_t i = 0; i < ids.size(); ++i) {
    Page& page = pages_[ids[i]];
    if (page.state != State::filling) continue;
    if (const int32_t known = find(keys[i]); known != kNone) {
      hold(known);
      pages_[known].uses = std::max(pages_[known].uses, uses);
      let_go(ids[i]);
      published[i] = known;
    } else {
      page.key = keys[i];
      page.uses = uses;
      page.group = 0;
      page.state = State::cached;
      insert_key(ids[i]);
      record(Change::stored, page.key);
      model_.tick();
    }
  }
  return published;
}

PrefixIndex::Ids PrefixIndex::use(IdSpan ids) {
  Ids before;
  Lock lock(*this);
  for (int64_t id : ids) {
    before.push_back(pages_[id].uses);
    if (pages_[id].uses < UINT32_MAX) ++pages_[id].uses;
  }
  return before;
}

void PrefixIndex::learn(IdSpan ids, bool is_load) {
  std::vector<Key> keys;
  for (int64_t id : ids) keys.push_back(key(id));
  std::vector<uint8_t> groups(ids.size());
  Lock lock(*this);
  model_.note_use(keys, is_load, groups);
  for (size_t i = 0; i < ids.size(); ++i) pages_[ids[i]].group = groups[i];
}

PrefixIndex::Ids PrefixIndex::next_to_evict(int64_t count) {
  Lock lock(*this);
  Ids ids(std::clamp<int64_t>(count, 0, header_->idle - header_->free));
  for (int64_t& id : ids) hold(id = least_valuable());
  return ids;
}

void PrefixIndex::hold_again(IdSpan ids) {
  // The pages are held already, so nothing that other members can see changes.
  for (int64_t id : ids) ++holds_[id];
}

void PrefixIndex::release(IdSpan ids) {
  {
    std::lock_guard guard(releases_mutex_);
    releases_.insert(releases_.end(), ids.rbegin(), ids.rend());
  }
  try {
    Lock lock(*this);
  } catch (const IndexBusy&) {
  }
}

void PrefixIndex::evict(IdSpan ids) {
  Lock lock(*this);
  for (int64_t id : ids) {
    if (pages_[id].state == State::cached && pages_[id].holders == me_ && holds_[id] == 1) {
      remove_key(id, State::stale);
      ++header_->evicted;
    }
    let_go(id);
  }
}

void PrefixIndex::clear() {
  Lock lock(*this);
  for (Page& page : std::span(pages_, size_)) page.state = State::stale;
  record(Change::cleared, {});
  rebuild();
}

void PrefixIndex::dismiss(int member) {
  const uint64_t bit = uint64_t{1} << member;
  Lock lock(*this);
  if (!(header_->members & bit)) return;
  for (Page& page : std::span(pages_, size_)) {
    // Nothing says which of its pages were leaves, so they are all equally new.
    if (page.holders & bit) page.released_at = header_->clock;
    page.holders &= ~bit;
  }
  header_->members &= ~bit;
  rebuild();
}

uint64_t PrefixIndex::members() {
  Lock lock(*this);
  return header_->members;
}

PrefixIndex::Counts PrefixIndex::counts() {
  Lock lock(*this);
  return {header_->free, header_->cached, size_ - header_->idle, header_->evicted};
}

std::vector<PrefixIndex::Change> PrefixIndex::changes(uint64_t& position) {
  std::vector<Change> found;
  if (position == header_->changes) return found;  // an idle poll takes no lock
  Lock lock(*this);
  const uint64_t end = header_->changes;
  if (end - position <= journal_.size()) {
    for (; position < end; ++position) found.push_back(journal_[position % journal_.size()]);
    return found;
  }
  found.push_back({{}, Change::cleared});
  for (const Page& page : std::span(pages_, size_)) {
    if (page.state == State::cached) found.push_back({page.key, Change::stored});
  }
  position = end;
  return found;
}

void PrefixIndex::record(Change::Kind kind, const Key& key) {
  journal_[header_->changes++ % journal_.size()] = {key, kind};
}

int32_t& PrefixIndex::bucket(const Key& key) {
  uint64_t hash;  // a key is a SHA-256 digest
  std::memcpy(&hash, key.data(), sizeof hash);
  return buckets_[hash & (buckets_for(size_) - 1)];
}

int32_t PrefixIndex::find(const Key& key) {
  int32_t id = bucket(key);
  while (id != kNone && pages_[id].key != key) id = pages_[id].next_in_bucket;
  return id;
}

void PrefixIndex::insert_key(int32_t id) {
  pages_[id].next_in_bucket = std::exchange(bucket(pages_[id].key), id);
  ++header_->cached;
}

void PrefixIndex::remove_key(int32_t id, State next) {
  pages_[id].state = next;
  int32_t* link = &bucket(pages_[id].key);
  while (*link != id) link = &pages_[*link].next_in_bucket;
  *link = pages_[id].next_in_bucket;
  --header_->cached;
  record(Change::removed, pages_[id].key);
}

// There must be a cached page that nobody holds.
int32_t PrefixIndex::least_valuable() {
  int32_t oldest = kNone, least = kNone;
  float worth_of_oldest = 0, worth_of_least = 0;
  for (int group = 0; group < ReuseModel::kGroups; ++group) {
    const int32_t id = pages_[size_ + group].newer;
    if (id >= size_) continue;
    const float worth = model_.worth(group, model_.now() - pages_[id].idle_since);
    if (oldest == kNone || pages_[id].released_at < pages_[oldest].released_at) {
      oldest = id;
      worth_of_oldest = worth;
    }
    if (least == kNone || worth < worth_of_least) {
      least = id;
      worth_of_least = worth;
    }
  }
  return worth_of_least < model_.clearly_less() * worth_of_oldest ? least : oldest;
}

void PrefixIndex::enqueue(int32_t id) {
  Page& page = pages_[id];
  const bool free = page.state != State::cached;
  if (free) page.state = State::free;
  page.older = free ? size_ + kFreeQueue : pages_[size_ + page.group].older;
  page.newer = pages_[page.older].newer;
  pages_[page.older].newer = pages_[page.newer].older = id;
  ++header_->idle;
  header_->free += free;
}

void PrefixIndex::dequeue(int32_t id) {
  const Page& page = pages_[id];
  pages_[page.older].newer = page.newer;
  pages_[page.newer].older = page.older;
  --header_->idle;
  header_->free -= page.state == State::free;
}

void PrefixIndex::hold(int32_t id) {
  if (!pages_[id].holders) dequeue(id);
  pages_[id].holders |= me_;
  ++holds_[id];
}

void PrefixIndex::let_go(int32_t id) {
  if (!holds_[id] || --holds_[id]) return;
  pages_[id].released_at = ++header_->clock;
  pages_[id].idle_since = model_.now();
  pages_[id].holders &= ~me_;
  if (!pages_[id].holders) enqueue(id);
}

void PrefixIndex::settle_releases() {
  std::lock_guard guard(releases_mutex_);
  for (int64_t id : releases_) let_go(id);
  releases_.clear();
}

void PrefixIndex::rebuild() {
  std::fill_n(buckets_, buckets_for(size_), kNone);
  for (int32_t id = size_; id < size_ + kQueues; ++id) pages_[id].older = pages_[id].newer = id;
  header_->free = header_->cached = header_->idle = 0;
  std::vector<int32_t> idle;
  for (int32_t id = size_; id-- > 0;) {
    if (pages_[id].state == State::cached) insert_key(id);
    if (!pages_[id].holders) idle.push_back(id);
  }
  std::ranges::stable_sort(idle, {}, [&](int32_t id) { return pages_[id].released_at; });
  for (int32_t id : idle) enqueue(id);
}

}  // namespace pdxfer
