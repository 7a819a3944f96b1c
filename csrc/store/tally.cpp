#include "store/tally.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <thread>

#include "xxh3.h"

namespace pdxfer {
namespace {

using namespace std::chrono_literals;

// The lock is held for a few system calls, so a holder that takes this long has been stopped.
constexpr auto kPatience = 5s;

File open_locked(const std::string& path) {
  while (true) {
    File file = create_file(path, O_RDWR);
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    for (auto pause = 50us; std::chrono::steady_clock::now() < deadline;) {
      // Any other error means that the file system has no locks.
      if (!flock(file.fd(), LOCK_EX | LOCK_NB) || errno != EWOULDBLOCK) return file;
      std::this_thread::sleep_for(pause);
      pause = std::min(2 * pause, 2000us);
    }
    // The stopped holder keeps the old file, and the others go on with a new one.
    if (const auto named = status_of(path); named && named->st_ino == file.status().st_ino) {
      remove_file(path);
    }
  }
}

std::string encode(const Totals& totals) {
  const std::string bytes(reinterpret_cast<const char*>(&totals), sizeof totals);
  Checksum checksum;
  checksum.add(bytes.data(), bytes.size());
  const Digest digest = checksum.finish();
  return bytes + std::string(digest.begin(), digest.end());
}

}  // namespace

void Totals::add(uint64_t bytes) {
  booked += bytes;
  added += bytes;
}

void Totals::remove(uint64_t bytes) {
  booked -= std::min(booked, bytes);
  removed += bytes;
}

Tally::Tally(const std::string& root) : Totals{}, file_(open_locked(root + "/tally")) {
  const std::string stored = file_.read_start(sizeof(Totals) + sizeof(Digest));
  Totals totals{};
  std::memcpy(&totals, stored.data(), std::min(stored.size(), sizeof totals));
  if (stored == encode(totals)) {
    static_cast<Totals&>(*this) = totals;
  } else {
    identity = random_number();
  }
}

// Closing is not enough, since a child that was forked meanwhile shares the open file.
Tally::~Tally() { flock(file_.fd(), LOCK_UN); }

void Tally::save() { file_.write_start(encode(*this)); }

}  // namespace pdxfer
