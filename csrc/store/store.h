// A folder of pages that any number of processes and hosts share. docs/format.md describes it.
//
// Pages are written in segments, so that many share one file and one sync. The file system is the
// index: a page's name is a hard link to its segment's table. Links and renames are atomic on
// network file systems too, where the locks and shared memory of an embedded database are not.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "store/channel.h"
#include "store/segments.h"

namespace pdxfer {

using Keys = std::vector<std::string>;
// Not vector<bool>, since several threads set them.
using Flags = std::vector<char>;

// One tensor of some pages in memory: a row of `pieces` addresses for each page.
struct PartMemory {
  const int64_t* addresses;
  size_t pieces, piece_bytes;
};

// The parts of each page that are stored in one PageFolder. A page is there only if all of its
// shares are.
struct Share {
  PageFolder page_folder;
  uint64_t page_bytes;
  std::string about;              // what the fingerprint stands for, for people
  std::vector<PartMemory> parts;  // only for `put` and `get`
};
using Shares = std::vector<Share>;

// Thread-safe. A page that fails is a warning. Only what concerns a whole call is thrown.
class Store {
 public:
  Store(std::string root, std::optional<uint64_t> cap, bool direct)
      : segments(std::move(root), cap), direct_(direct) {}

  // With `leading`, it stops at the first page that is not there.
  Flags exists(const Shares& shares, const Keys& keys, bool leading);
  Flags put(const Shares& shares, const Keys& keys);
  Flags get(const Shares& shares, const Keys& keys);
  void touch(const Shares& shares, const Keys& keys);
  // Reads a page, and says what is wrong with it. Nothing is, if it has gone.
  std::optional<std::string> verify(const PageFolder& page_folder, const std::string& key,
                                    bool version_1);

  std::vector<std::string> take_warnings();
  // Whether a `put` has found the folder without its pdxfer.json since the last call.
  bool lacks_marker() { return lacks_marker_.exchange(false); }

  Segments segments;
  // Apart, so that a read never queues behind writes.
  Channels readers, writers;

 private:
  class Finder;
  struct Place;
  struct Read;
  struct Write;

  void read(const Read& job, const Keys& keys, Channel& channel, Flags& whole);
  void write(Write& job, const Keys& keys, Channel& channel);
  size_t give_names(const Share& share, const Table& table, const File& file);
  void with_data(const std::string& path, int flags, const std::function<void(const File&)>& step);
  std::string data_path(const Place& place) const;
  void discard(const std::string& name, const Table* table, const std::string& why);
  void warn(std::string message);

  std::atomic<bool> direct_, lacks_marker_ = false;
  std::mutex mutex_;
  std::vector<std::string> warnings_;
};

}  // namespace pdxfer
