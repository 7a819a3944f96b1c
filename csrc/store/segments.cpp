#include "store/segments.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <thread>

namespace pdxfer {
namespace {

// An entry that has been in `writing` for this long was left by a process that died.
constexpr uint64_t kAbandonedAfter = 600 * kSecond;
constexpr uint64_t kRecountAfter = 600 * kSecond;
// A recount lists every segment. Doing it once for each sixteenth of the cap that is written
// keeps its cost for each segment constant.
constexpr uint64_t kRecountsPerCap = 16, kLeastBytesBetweenRecounts = 1 << 30;
constexpr uint64_t kListingLasts = 2 * kSecond;
constexpr int kMostWaitsForRoom = 20;
// Other processes may be listing the same entries, and a shorter list goes stale less.
constexpr size_t kMostListedEntries = 4096;

bool is_older_than(uint64_t time, uint64_t age) { return time + age < wall_clock(); }

std::set<Entry> entries_in(const std::string& folder) {
  std::set<Entry> entries;
  for (const auto& name : list_folder(folder)) {
    if (auto entry = Entry::parse(name)) entries.insert(entries.end(), std::move(*entry));
  }
  return entries;
}

bool is_recount_due(const Totals& totals, uint64_t cap) {
  const uint64_t bytes = std::max(cap / kRecountsPerCap, kLeastBytesBetweenRecounts);
  return is_older_than(totals.counted_at, kRecountAfter) ||
         totals.added - totals.added_at_count > bytes;
}

}  // namespace

std::optional<Entry> Entry::parse(const std::string& name) {
  Entry entry;
  char segment[65], fingerprint[65];
  if (std::sscanf(name.c_str(), "%16" SCNx64 "-%64[0-9a-fv]-%15" SCNu64 "-%64[0-9a-f]", &entry.time,
                  segment, &entry.bytes, fingerprint) != 4) {
    return std::nullopt;
  }
  entry.segment = segment;
  entry.fingerprint = fingerprint;
  return entry.name() == name ? std::optional(entry) : std::nullopt;
}

std::string Entry::name() const {
  return hex(time) + "-" + segment + "-" + std::to_string(bytes) + "-" + fingerprint;
}

// An outer folder spans 18 minutes, and an inner one 4 seconds.
std::string Segments::queue_path(const Entry& entry) const {
  const std::string name = entry.name();
  return root_ + "/queue/" + name.substr(0, 6) + "/" + name.substr(6, 2) + "/" + name;
}

Entry Segments::begin(const Table& table, uint64_t created_at) {
  const uint64_t data_bytes = table.keys.size() * table.page_bytes;
  const uint64_t bytes = data_bytes + whole_blocks(table.encode().size());
  // Of segments that were used at the same time, the newest sorts first. That evicts the ends of
  // prompts first even where file times are whole seconds, as on 3FS.
  const Entry entry{wall_clock(), hex(~created_at) + hex(random_number()), bytes,
                    table.page_folder.fingerprint};
  if (cap_ && bytes > *cap_) {
    throw std::runtime_error("a page takes " + std::to_string(bytes) + " bytes, and max_bytes is " +
                             std::to_string(*cap_));
  }
  for (int waits = 0;;) {
    Totals seen;
    {
      Tally tally(root_);
      if (book(tally, entry)) return entry;
      seen = tally;
    }
    if (const auto evicted = seen.counted_at ? claim_least_used() : std::nullopt) {
      remove_names(*evicted);
      if (hand_over(*evicted, entry, data_bytes)) return entry;
      remove_files(*evicted);
      continue;
    }
    // With nothing to evict, either the total is wrong or writes in flight take all the room.
    if (waits == kMostWaitsForRoom) {
      throw std::runtime_error("max_bytes is " + std::to_string(*cap_) +
                               ", and other writes in flight take " + std::to_string(seen.booked));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(waits++));
    recount();
  }
}

// Says whether there was room. If not, the tally is not saved.
bool Segments::book(Tally& tally, const Entry& entry) {
  if (cap_ && (!tally.counted_at || tally.booked + entry.bytes > *cap_)) return false;
  tally.add(entry.bytes);
  tally.save();
  create_file(writing_path(entry), O_WRONLY | O_EXCL);
  if (cap_ && is_recount_due(tally, *cap_)) wants_maintenance_ = true;
  return true;
}

// Gives an evicted segment's room and data file to a new one, if that room is enough. Writing over
// blocks is much quicker than freeing them, which a disk may be told of, and allocating others.
// A reader that still has the file open finds wrong checksums, and has a miss.
bool Segments::hand_over(const Entry& evicted, const Entry& successor, uint64_t data_bytes) {
  const std::string data = data_path(evicted.segment);
  const auto status = status_of(data);
  // A second link would be somebody's copy of the store.
  if (!status || !S_ISREG(status->st_mode) || status->st_nlink != 1) return false;
  if (access(data.c_str(), W_OK)) return false;
  if (uint64_t(status->st_size) > data_bytes && truncate(data.c_str(), data_bytes)) return false;
  const File freed_after_the_lock(writing_path(evicted), O_RDONLY);
  Tally tally(root_);
  tally.remove(evicted.bytes);
  if (!book(tally, successor)) return false;
  move_file(data, data_path(successor.segment));
  remove_file(writing_path(evicted));
  return true;
}

std::string Segments::enqueue(Entry entry, uint64_t used_at) {
  const std::string from = writing_path(entry), data = data_path(entry.segment);
  set_modified_at(data, used_at);
  // The time is read back, since the file system may have rounded it.
  const auto status = status_of(data);
  if (!status) fail(data);
  entry.time = modified_at(*status);
  if (!move_file(from, queue_path(entry))) fail(from);
  return queue_path(entry);
}

size_t Segments::destroy(const Entry& entry) {
  const size_t pages = remove_names(entry);
  remove_files(entry);
  return pages;
}

// The table goes last, so that whoever sweeps up after a kill can still find the rest.
void Segments::remove_files(const Entry& entry) {
  remove_file(data_path(entry.segment));
  const File freed_after_the_lock(writing_path(entry), O_RDONLY);
  Tally tally(root_);
  if (unlink(writing_path(entry).c_str())) return;
  tally.remove(entry.bytes);
  tally.save();
}

size_t Segments::remove_names(const Entry& entry) {
  const File file(writing_path(entry), O_RDONLY);
  if (!file && is_absent()) return 0;
  try {
    if (entry.is_version_1()) {
      const auto name = Version1Header::decode(file.read_start(kDiskBlock)).name;
      return is_plain_name(name) && name.ends_with(".page") && remove_file(page_path(name));
    }
    const Table table = Table::read(file);
    const struct stat own = file.status();
    const bool has_every_name = own.st_nlink == table.keys.size() + 1;
    size_t removed = 0;
    for (const auto& key : table.keys) {
      const std::string name = table.page_folder.name(key);
      removed += has_every_name ? remove_file(page_path(name)) : remove_name(name, table.segment);
    }
    return removed;
  } catch (const Damaged&) {
    // Its writer died before it gave any names, or else they are removed as lookups meet them.
    return 0;
  }
}

bool Segments::remove_name(const std::string& name, const std::string& segment) {
  const File file(page_path(name), O_RDONLY);
  try {
    if (!file || Table::read(file).segment != segment) return false;
  } catch (const Damaged&) {
  }
  return remove_file(file.path());
}

// Moves an entry to `writing`, unless another process is faster.
std::optional<Entry> Segments::claim(const std::string& path, Entry entry) {
  entry.time = wall_clock();
  return move_file(path, writing_path(entry)) ? std::optional(entry) : std::nullopt;
}

std::optional<Entry> Segments::claim_least_used() {
  const uint64_t began = wall_clock();
  while (auto entry = take_oldest()) {
    const std::string path = queue_path(*entry);
    const auto data = status_of(entry->is_version_1() ? path : data_path(entry->segment));
    // The second test ends the search even if others keep using every segment.
    if (!data || modified_at(*data) <= entry->time || entry->time >= began) {
      if (auto claimed = claim(path, *entry)) return claimed;
      continue;
    }
    entry->time = modified_at(*data);
    {
      // A recount that is under way may miss this entry, or see it twice.
      Tally tally(root_);
      if (!move_file(path, queue_path(*entry))) continue;
      tally.add(entry->bytes);
      tally.remove(entry->bytes);
      tally.save();
    }
    const std::lock_guard lock(mutex_);
    if (!oldest_.empty() && *entry < *oldest_.rbegin()) oldest_.insert(*entry);
  }
  return std::nullopt;
}

std::optional<Entry> Segments::take_oldest() {
  const std::lock_guard lock(mutex_);
  if (oldest_.empty() || is_older_than(listed_at_, kListingLasts)) {
    oldest_.clear();
    walk_queue([&](const std::set<Entry>& entries) {
      oldest_.insert(entries.begin(),
                     std::next(entries.begin(), std::min(entries.size(), kMostListedEntries)));
      return false;
    });
    listed_at_ = wall_clock();
  }
  if (oldest_.empty()) return std::nullopt;
  return std::move(oldest_.extract(oldest_.begin()).value());
}

void Segments::walk_queue(const std::function<bool(const std::set<Entry>&)>& visit) {
  for (const auto& outer_name : list_folder(root_ + "/queue")) {
    const std::string outer = root_ + "/queue/" + outer_name;
    for (const auto& inner_name : list_folder(outer)) {
      const std::string inner = outer + "/" + inner_name;
      auto entries = entries_in(inner);
      std::erase_if(entries, [&](const Entry& one) { return folder_of(queue_path(one)) != inner; });
      if (entries.empty()) {
        rmdir(inner.c_str());
      } else if (!visit(entries)) {
        return;
      }
    }
    rmdir(outer.c_str());  // which fails unless it is empty
  }
}

size_t Segments::clear(const std::string& fingerprint) {
  size_t pages = 0;
  walk_queue([&](const std::set<Entry>& entries) {
    for (const Entry& entry : entries) {
      if (fingerprint.empty() || entry.fingerprint == fingerprint) {
        if (const auto claimed = claim(queue_path(entry), entry)) pages += destroy(*claimed);
      }
    }
    return true;
  });
  return pages;
}

std::map<std::string, uint64_t> Segments::bytes_by_fingerprint() {
  std::map<std::string, uint64_t> bytes;
  walk_queue([&](const std::set<Entry>& entries) {
    for (const Entry& entry : entries) {
      if (!entry.is_version_1()) bytes[entry.fingerprint] += entry.bytes;
    }
    return true;
  });
  return bytes;
}

void Segments::maintain() {
  for (const Entry& entry : entries_in(root_ + "/writing")) {
    if (!is_older_than(entry.time, kAbandonedAfter)) continue;
    if (const auto claimed = claim(writing_path(entry), entry)) destroy(*claimed);
  }
  if (!cap_) return;
  enqueue_version_1_pages();
  {
    Tally tally(root_);
    if (!is_recount_due(tally, *cap_)) return;
    // This tells the other processes that they need not recount too.
    if (tally.counted_at) tally.counted_at = wall_clock();
    tally.added_at_count = tally.added;
    tally.save();
  }
  recount();
}

// Others go on writing during the listing, so it gives only bounds. A total within them stays.
void Segments::recount() {
  const Totals before = [&] {
    Tally tally(root_);
    tally.save();
    return Totals(tally);
  }();
  std::set<Entry> writing = entries_in(root_ + "/writing");
  uint64_t queued = 0;
  walk_queue([&](const std::set<Entry>& entries) {
    for (const Entry& entry : entries) queued += entry.bytes;
    return !stopped_;
  });
  writing.merge(entries_in(root_ + "/writing"));

  Tally tally(root_);
  if (stopped_ || tally.identity != before.identity) return;
  const uint64_t least = queued - std::min(queued, tally.removed - before.removed);
  uint64_t most = queued + (tally.added - std::min(tally.added, before.added));
  for (const Entry& entry : writing) most += entry.bytes;
  tally.booked = tally.counted_at ? std::clamp(tally.booked, least, most) : most;
  tally.counted_at = wall_clock();
  tally.added_at_count = tally.added;
  tally.save();
}

// Brings version 1 pages under the cap, by giving each a second name in the queue. The pages stay
// where they are, so this may be killed and begun again at any point.
void Segments::enqueue_version_1_pages() {
  // Only version 1 writes in `unfinished`, so that folder's time says whether pages have come.
  const auto drafts = status_of(root_ + "/unfinished");
  const std::string state = hex(drafts ? modified_at(*drafts) : 0);
  const File done = create_file(root_ + "/enqueued", O_RDWR);
  if (flock(done.fd(), LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK) return;
  if (done.read_start(state.size()) == state) return;

  for (const auto& fingerprint : list_folder(page_path(""))) {
    for (const auto& bucket : list_folder(page_path(fingerprint))) {
      if (bucket.size() != 2) continue;
      const std::string folder = page_path(fingerprint + "/" + bucket + "/");
      uint64_t bytes = 0;
      for (const auto& name : list_folder(folder)) {
        const std::string path = folder + name;
        const auto page = stopped_ || !name.ends_with(".page") ? std::nullopt : status_of(path);
        if (!page || page->st_nlink > 1 || !S_ISREG(page->st_mode)) continue;
        const Entry entry{modified_at(*page), "v1" + hex(page->st_ino), uint64_t(page->st_size),
                          fingerprint};
        if (!Entry::parse(entry.name())) continue;
        const std::string queued = queue_path(entry);
        if (with_folders(queued, [&] { return !link(path.c_str(), queued.c_str()); })) {
          bytes += entry.bytes;
        } else if (errno != EEXIST && !is_absent()) {
          fail(queued);
        }
      }
      Tally tally(root_);
      tally.add(bytes);
      tally.save();
      if (stopped_) return;
    }
  }
  recount();
  if (!stopped_) done.write_start(state);
  const std::lock_guard lock(mutex_);
  oldest_.clear();
}

}  // namespace pdxfer
