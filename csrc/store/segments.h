// A store's segments, in the order of their last use, and the cap on their bytes.
//
// A segment's table has one name of its own, which says what state the segment is in:
//
//   writing/ENTRY   it is being written or removed. What a kill leaves here is swept away later.
//   queue/A/B/ENTRY it is whole. A and B are leading digits of the entry's time, so the oldest
//                   entries are found by listing three small folders.
//
// Each change of state is one rename, which only one process can win, on whichever host it runs.
// Using a segment only sets its data file's time. The entry is moved back in the queue when an
// eviction comes to it.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "store/table.h"
#include "store/tally.h"

namespace pdxfer {

// All that a segment's own name says, so that counting the store opens no file.
struct Entry {
  uint64_t time;
  std::string segment;
  uint64_t bytes;
  std::string fingerprint;

  static std::optional<Entry> parse(const std::string& name);
  std::string name() const;
  // Such an entry is a second name of a version 1 page, which is table and data in one file.
  bool is_version_1() const { return segment.starts_with("v1"); }
  auto operator<=>(const Entry&) const = default;
};

// Thread-safe. Failures are std::runtime_error.
class Segments {
 public:
  Segments(std::string root, std::optional<uint64_t> cap) : root_(std::move(root)), cap_(cap) {}

  std::optional<uint64_t> cap() const { return cap_; }
  std::string page_path(const std::string& name) const { return root_ + "/pages/" + name; }
  std::string data_path(const std::string& segment) const { return root_ + "/data/" + segment; }
  std::string writing_path(const Entry& entry) const { return root_ + "/writing/" + entry.name(); }
  std::string queue_path(const Entry& entry) const;

  // Makes room for a new segment, and creates its empty table in `writing`. Its data file may then
  // exist already, with an evicted segment's bytes, and no longer than it is to be.
  Entry begin(const Table& table, uint64_t created_at);
  // Moves a segment from `writing` to the queue. Returns its new path.
  std::string enqueue(Entry entry, uint64_t used_at);
  // Removes a segment that is in `writing`, with its pages' names. Returns how many those were.
  size_t destroy(const Entry& entry);
  // Removes a page's name, unless the page has been written anew in another segment.
  bool remove_name(const std::string& name, const std::string& segment);

  // Removes the segments of one fingerprint, or of all if it is empty. Counts their pages.
  size_t clear(const std::string& fingerprint);
  std::map<std::string, uint64_t> bytes_by_fingerprint();

  // The work that takes longer in a larger store, which is for a thread of its own.
  void maintain();
  bool wants_maintenance() { return wants_maintenance_.exchange(false); }
  void stop_maintenance() { stopped_ = true; }

 private:
  bool book(Tally& tally, const Entry& entry);
  std::optional<Entry> claim_least_used();
  bool hand_over(const Entry& evicted, const Entry& successor, uint64_t data_bytes);
  std::optional<Entry> take_oldest();
  // Visits the queue's innermost folders, oldest first, while `visit` returns true.
  void walk_queue(const std::function<bool(const std::set<Entry>&)>& visit);
  std::optional<Entry> claim(const std::string& path, Entry entry);
  size_t remove_names(const Entry& entry);
  void remove_files(const Entry& entry);
  void recount();
  void enqueue_version_1_pages();

  const std::string root_;
  const std::optional<uint64_t> cap_;
  std::atomic<bool> wants_maintenance_ = false, stopped_ = false;
  std::mutex mutex_;
  std::set<Entry> oldest_;  // the front of the queue, as it was at `listed_at_`
  uint64_t listed_at_ = 0;
};

}  // namespace pdxfer
