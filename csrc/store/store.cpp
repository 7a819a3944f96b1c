#include "store/store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <system_error>
#include <utility>

namespace pdxfer {
namespace {

// A batch is spread over the channels, in segments of this size. Smaller ones spend their time on
// syncs, and larger ones make eviction coarse.
constexpr uint64_t kLeastSegmentBytes = 4 << 20, kMostSegmentBytes = 32 << 20;
constexpr uint64_t kLeastSegmentsUnderCap = 64;
// One read's checksums are computed while other reads are in flight.
constexpr uint64_t kReadBytes = 2 << 20;
constexpr size_t kMostWarnings = 16;

void add_page(Transfer& transfer, const Share& share, size_t page) {
  for (const PartMemory& part : share.parts) {
    for (const int64_t address : std::span(part.addresses + page * part.pieces, part.pieces)) {
      transfer.add(reinterpret_cast<char*>(address), part.piece_bytes);
    }
    transfer.pad();
  }
}

Digest checksum_of(const Share& share, size_t page) {
  Checksum checksum;
  for (const PartMemory& part : share.parts) {
    for (const int64_t address : std::span(part.addresses + page * part.pieces, part.pieces)) {
      checksum.add(reinterpret_cast<const char*>(address), part.piece_bytes);
    }
    const uint64_t bytes = part.pieces * part.piece_bytes;
    checksum.add_zeros(whole_blocks(bytes) - bytes);
  }
  return checksum.finish();
}

void expect_bytes(uint64_t found, uint64_t wanted) {
  if (found == wanted) return;
  throw Damaged("it has " + std::to_string(found) + " bytes, not " + std::to_string(wanted));
}

size_t slot_in(const Table& table, const PageFolder& page_folder, const std::string& key) {
  const auto slot = table.slot_of(key);
  if (!slot || table.page_folder != page_folder) throw Damaged("its header is not this page's");
  return *slot;
}

Digest version_1_checksum(std::string_view block, const std::string& name, uint64_t page_bytes) {
  const auto header = Version1Header::decode(block);
  if (header.name != name) throw Damaged("its header is not this page's");
  expect_bytes(page_bytes, header.page_bytes);
  return header.checksum;
}

}  // namespace

// Where a page's bytes are. A version 1 page has no table, and is in the file of its name.
struct Store::Place {
  std::shared_ptr<const Table> table;
  size_t slot;
  std::string version_1_name;
};

// Pages that lie one after the other in one file. `pages` has their positions in the batch.
struct Store::Read {
  const Share* share;
  Place first;
  std::vector<size_t> pages;
};

// Pages for one new segment.
struct Store::Write {
  const Share* share;
  std::vector<size_t> pages;
  uint64_t created_at, used_at;
  std::string failure = {}, queue_folder = {};
};

// Finds pages of one share. Neighbours in a prompt tend to share a table, so it keeps the last.
class Store::Finder {
 public:
  Finder(Store& store, const Share& share) : store_(store), share_(share) {}

  std::optional<Place> find(const std::string& key) {
    if (const auto slot = has_every_name_ ? table_->slot_of(key) : std::nullopt) {
      return Place{table_, *slot, {}};
    }
    if (auto place = find_in_segment(key)) return place;
    const std::string name = share_.page_folder.version_1_name(key);
    const auto status = status_of(store_.segments.page_path(name));
    try {
      if (!status) return std::nullopt;
      expect_bytes(status->st_size, kDiskBlock + share_.page_bytes);
      return Place{nullptr, 0, name};
    } catch (const Damaged& damage) {
      store_.discard(name, nullptr, damage.what());
      return std::nullopt;
    }
  }

 private:
  std::optional<Place> find_in_segment(const std::string& key) {
    const std::string name = share_.page_folder.name(key);
    const File file(store_.segments.page_path(name), O_RDONLY);
    if (!file && is_absent()) return std::nullopt;
    has_every_name_ = false;
    table_ = nullptr;
    try {
      table_ = std::make_shared<Table>(Table::read(file));
      const size_t slot = slot_in(*table_, share_.page_folder, key);
      expect_bytes(table_->page_bytes, share_.page_bytes);
      const std::string path = store_.segments.data_path(table_->segment);
      const auto data = status_of(path);
      if (!data && !is_absent()) fail(path);
      if (!data && !status_of(file.path())) return std::nullopt;  // It has just been evicted.
      if (!data) throw Damaged("its data file is missing");
      const uint64_t pages = data->st_size / share_.page_bytes;
      if (slot >= pages) throw Damaged("it is truncated");
      // With a link for each page and its own name, the table can answer for all of its pages.
      has_every_name_ =
          file.status().st_nlink == table_->keys.size() + 1 && pages >= table_->keys.size();
      return Place{table_, slot, {}};
    } catch (const Damaged& damage) {
      store_.discard(name, table_.get(), damage.what());
    } catch (const std::system_error& error) {
      store_.warn(std::string("A page cannot be read: ") + error.what());
    }
    return std::nullopt;
  }

  Store& store_;
  const Share& share_;
  std::shared_ptr<const Table> table_;
  bool has_every_name_ = false;
};

Flags Store::exists(const Shares& shares, const Keys& keys, bool leading) {
  Flags there(keys.size(), true);
  for (const Share& share : shares) {
    Finder finder(*this, share);
    for (size_t page = 0; page < there.size(); ++page) {
      if (!there[page] || finder.find(keys[page])) continue;
      there[page] = false;
      if (leading) there.resize(page);
    }
  }
  return there;
}

void Store::touch(const Shares& shares, const Keys& keys) {
  const uint64_t now = wall_clock();
  for (const Share& share : shares) {
    Finder finder(*this, share);
    std::set<std::string> touched;
    for (size_t depth = 0; depth < keys.size(); ++depth) {
      const auto place = finder.find(keys[depth]);
      if (place && touched.insert(data_path(*place)).second) {
        set_modified_at(data_path(*place), now - depth);
      }
    }
  }
}

Flags Store::get(const Shares& shares, const Keys& keys) {
  Flags whole(keys.size(), true);
  std::vector<Read> jobs;
  for (const Share& share : shares) {
    Finder finder(*this, share);
    for (size_t page = 0; page < keys.size(); ++page) {
      const auto place = finder.find(keys[page]);
      Read* last = jobs.empty() ? nullptr : &jobs.back();
      if (!place) {
        whole[page] = false;
      } else if (last && place->table && last->first.table &&
                 last->first.table->segment == place->table->segment &&
                 last->first.slot + last->pages.size() == place->slot &&
                 last->pages.size() * share.page_bytes < kReadBytes) {
        last->pages.push_back(page);
      } else {
        jobs.push_back({&share, *place, {page}});
      }
    }
  }
  readers.run(jobs.size(),
              [&](size_t at, Channel& through) { read(jobs[at], keys, through, whole); });
  return whole;
}

void Store::read(const Read& job, const Keys& keys, Channel& channel, Flags& whole) {
  const Share& share = *job.share;
  const Table* table = job.first.table.get();
  const auto miss = [&](size_t page) { std::atomic_ref(whole[page]).store(false); };
  // Pages that were evicted since they were found are ordinary misses.
  const auto was_evicted = [&] { return !status_of(data_path(job.first)) && is_absent(); };
  const auto damaged = [&](size_t page, const std::string& why) {
    miss(page);
    if (was_evicted()) return;
    discard(table ? share.page_folder.name(keys[page]) : job.first.version_1_name, table, why);
  };
  try {
    std::string header(table ? 0 : kDiskBlock, '\0');
    with_data(data_path(job.first), O_RDONLY, [&](const File& file) {
      Transfer transfer(channel, file, job.first.slot * share.page_bytes, false);
      transfer.add(header.data(), header.size());
      for (const size_t page : job.pages) add_page(transfer, share, page);
      transfer.flush();
    });
    for (size_t at = 0; at < job.pages.size(); ++at) {
      const Digest stored =
          table ? table->checksums.at(job.first.slot + at)
                : version_1_checksum(header, job.first.version_1_name, share.page_bytes);
      const size_t page = job.pages[at];
      if (checksum_of(share, page) != stored) damaged(page, "its checksum is wrong");
    }
  } catch (const Stalled&) {
    throw;
  } catch (const Damaged& damage) {
    for (const size_t page : job.pages) damaged(page, damage.what());
  } catch (const std::runtime_error& error) {
    for (const size_t page : job.pages) miss(page);
    if (!was_evicted()) warn(std::string("A page cannot be read: ") + error.what());
  }
}

Flags Store::put(const Shares& shares, const Keys& keys) {
  const uint64_t now = wall_clock();
  std::vector<Write> jobs;
  for (const Share& share : shares) {
    Finder finder(*this, share);
    std::vector<size_t> due;
    for (size_t page = 0; page < keys.size(); ++page) {
      if (!finder.find(keys[page])) due.push_back(page);
    }
    uint64_t bytes = std::clamp(due.size() * share.page_bytes / writers.size(), kLeastSegmentBytes,
                                kMostSegmentBytes);
    if (segments.cap()) bytes = std::min(bytes, *segments.cap() / kLeastSegmentsUnderCap);
    const size_t most = std::clamp<size_t>(bytes / share.page_bytes, 1, Table::kMostPages);
    for (auto at = due.begin(), end = at; at != due.end(); at = end) {
      end = at + std::min<size_t>(most, due.end() - at);
      // Later pages count as used earlier, so that the end of a prompt is evicted first.
      jobs.push_back({&share, {at, end}, now + *at, now - *at});
    }
  }
  writers.run(jobs.size(), [&](size_t at, Channel& through) { write(jobs[at], keys, through); });

  Flags stored(keys.size(), true);
  std::set<std::string> folders;
  std::string failure;
  for (const Write& job : jobs) {
    if (!job.failure.empty()) {
      failure = job.failure;
      for (const size_t page : job.pages) stored[page] = false;
    } else if (!job.queue_folder.empty()) {
      const std::string names = folder_of(segments.page_path(job.share->page_folder.name("")));
      folders.insert({job.queue_folder, names, segments.data_path("")});
    }
  }
  for (const auto& folder : folders) sync_folder(folder);
  if (const auto lost = std::count(stored.begin(), stored.end(), false)) {
    warn(std::to_string(lost) + " pages were not stored: " + failure);
  }
  return stored;
}

// A page gets its name only when its bytes are on disk, so a name never leads to half a page.
void Store::write(Write& job, const Keys& keys, Channel& channel) {
  const Share& share = *job.share;
  // The segment has no name yet. One of the same length lets `begin` size the table.
  Table table{hex(0) + hex(0), share.page_folder, share.page_bytes, {}, {}};
  for (const size_t page : job.pages) {
    table.keys.push_back(keys[page]);
    table.checksums.push_back(checksum_of(share, page));
  }
  std::optional<Entry> entry;
  const auto undo = [&] {
    try {
      if (entry) segments.destroy(*entry);
    } catch (const std::runtime_error&) {
      // It stays in `writing`, and is swept away later.
    }
  };
  try {
    entry = segments.begin(table, job.created_at);
    table.segment = entry->segment;
    const File table_file(segments.writing_path(*entry), O_WRONLY);
    table_file.write_start(table.encode());
    // The table's write begins now, so that its sync has little left to do.
    sync_file_range(table_file.fd(), 0, 0, SYNC_FILE_RANGE_WRITE);
    with_data(segments.data_path(table.segment), O_WRONLY | O_CREAT, [&](const File& file) {
      Transfer transfer(channel, file, 0, true);
      for (const size_t page : job.pages) add_page(transfer, share, page);
      transfer.flush();
      file.sync();
    });
    table_file.sync();
    if (give_names(share, table, table_file)) {
      job.queue_folder = folder_of(segments.enqueue(*entry, job.used_at));
    } else {
      undo();  // Another writer was faster with every page.
    }
  } catch (const Stalled&) {
    throw;  // Removing its files would hang too.
  } catch (const std::runtime_error& error) {
    job.failure = error.what();
    undo();
  }
}

// Returns how many of the pages had no name yet.
size_t Store::give_names(const Share& share, const Table& table, const File& file) {
  const std::string about = segments.page_path(share.page_folder.fingerprint + "/about.json");
  if (const auto status = status_of(about); !status || !status->st_size) {
    create_file(about, O_WRONLY).write_start(share.about);
    if (!status_of(segments.page_path("../pdxfer.json"))) lacks_marker_ = true;
  }
  size_t named = 0;
  for (const auto& key : table.keys) {
    const std::string path = segments.page_path(table.page_folder.name(key));
    if (with_folders(path, [&] { return !link(file.path().c_str(), path.c_str()); })) {
      ++named;
    } else if (errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS || errno == EMLINK) {
      // Where there are no hard links, a copy of the table serves as well.
      const File copy = create_file(path, O_WRONLY);
      copy.write_start(table.encode());
      copy.sync();
      ++named;
    } else if (errno != EEXIST) {
      fail(path);
    }
  }
  return named;
}

// Opens a data file for `step`. A file system may refuse O_DIRECT at the open, or at the I/O.
void Store::with_data(const std::string& path, int flags,
                      const std::function<void(const File&)>& step) {
  const bool direct = direct_;
  try {
    const int all = flags | (direct ? O_DIRECT : 0);
    const File file = flags & O_CREAT ? create_file(path, all) : File(path, all);
    if (!file) fail(path);
    step(file);
  } catch (const std::system_error& error) {
    if (!direct || error.code() != std::errc::invalid_argument) throw;
    if (direct_.exchange(false)) {
      warn(folder_of(path) + " refuses O_DIRECT, so pages go through the page cache");
    }
    with_data(path, flags, step);
  }
}

std::optional<std::string> Store::verify(const PageFolder& page_folder, const std::string& key,
                                         bool version_1) {
  const std::string name = version_1 ? page_folder.version_1_name(key) : page_folder.name(key);
  const File named(segments.page_path(name), O_RDONLY);
  const auto was_evicted = [&] { return !status_of(named.path()) && is_absent(); };
  try {
    std::string path = named.path();
    uint64_t offset = kDiskBlock, bytes = 0;
    Digest stored;
    if (version_1) {
      const uint64_t size = named.status().st_size;
      if (size < kDiskBlock) throw Damaged("it has no header");
      bytes = size - kDiskBlock;
      stored = version_1_checksum(named.read_start(kDiskBlock), name, bytes);
    } else {
      const Table table = Table::read(named);
      const size_t slot = slot_in(table, page_folder, key);
      path = segments.data_path(table.segment);
      bytes = table.page_bytes, offset = slot * bytes, stored = table.checksums[slot];
    }
    Checksum checksum;
    readers.run(1, [&](size_t, Channel& channel) {
      with_data(path, O_RDONLY, [&](const File& file) {
        checksum = {};
        for (uint64_t done = 0, step; done < bytes; done += step) {
          step = std::min<uint64_t>(bytes - done, Channel::kBufferBytes);
          iovec span{channel.buffer(), whole_blocks(step)};
          channel.move(file, {&span, 1}, offset + done, false);
          checksum.add(channel.buffer(), step);
        }
      });
    });
    if (checksum.finish() != stored) throw Damaged("its checksum is wrong");
    return std::nullopt;
  } catch (const Damaged& damage) {
    if (was_evicted()) return std::nullopt;
    return damage.what();
  } catch (const std::system_error& error) {
    if (was_evicted()) return std::nullopt;
    return "it cannot be read: " + error.code().message();
  }
}

std::string Store::data_path(const Place& place) const {
  return place.table ? segments.data_path(place.table->segment)
                     : segments.page_path(place.version_1_name);
}

// Takes a damaged page's name away, so that the next `put` writes the page anew.
void Store::discard(const std::string& name, const Table* table, const std::string& why) {
  warn("The page " + segments.page_path(name) + " is damaged, and is a miss: " + why);
  try {
    table ? segments.remove_name(name, table->segment) : remove_file(segments.page_path(name));
  } catch (const std::system_error&) {
    // A store that is read-only still has its other pages to give.
  }
}

void Store::warn(std::string message) {
  const std::lock_guard lock(mutex_);
  if (warnings_.size() < kMostWarnings) warnings_.push_back(std::move(message));
}

std::vector<std::string> Store::take_warnings() {
  const std::lock_guard lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace pdxfer
