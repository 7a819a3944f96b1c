// What the two engines tell each other. Prefill sends a notice for each batch of rows that it
// writes, and decode answers with the count of notices that it has dealt with.
#pragma once

#include <bit>
#include <cstring>
#include <stdexcept>
#include <string>

#include "transfer/route.h"

namespace pdxfer {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

constexpr uint64_t kWindow = 64;  // notices that decode has not yet answered
constexpr size_t kMostEntries = 256;

struct PeerFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* what, uint64_t value) {
  if (!holds) throw PeerFault(std::string(what) + " " + std::to_string(value));
}

// Rows [start, end) of a piece. Packed entries lie in the notice's slot, one after another.
struct Entry {
  uint32_t piece;
  Lane lane;
  uint32_t start, end;
  uint64_t checksum;
};

struct Notice {
  struct Header {
    uint64_t sequence, leg, slot;
  } header{};
  std::vector<Entry> entries;

  static constexpr size_t kMostBytes = sizeof(Header) + kMostEntries * sizeof(Entry);

  // The size of its frame, once it has been parsed.
  int64_t frame_bytes(const Route& route) const {
    int64_t bytes = 0;
    for (const Entry& entry : entries) {
      if (entry.lane != Lane::packed) continue;
      bytes += Dense::slot_bytes(route.pieces[entry.piece].copy, entry.end - entry.start);
    }
    return bytes;
  }

  std::string pack() const {
    std::string bytes(reinterpret_cast<const char*>(&header), sizeof header);
    return bytes.append(reinterpret_cast<const char*>(entries.data()),
                        entries.size() * sizeof(Entry));
  }

  // Checks all that does not depend on the grant, and throws PeerFault.
  static Notice parse(const std::string& bytes, const Route& route, const Ring& ring) {
    const size_t count = (bytes.size() - sizeof(Header)) / sizeof(Entry);
    require(count <= kMostEntries && bytes.size() == sizeof(Header) + count * sizeof(Entry),
            "a notice has the impossible size", bytes.size());
    Notice notice{{}, std::vector<Entry>(count)};
    std::memcpy(&notice.header, bytes.data(), sizeof(Header));
    std::copy(bytes.begin() + sizeof(Header), bytes.end(),
              reinterpret_cast<char*>(notice.entries.data()));
    require(notice.header.slot < uint64_t(ring.slots), "a notice names slot", notice.header.slot);
    int64_t filled = 0;
    for (const Entry& entry : notice.entries) {
      require(entry.piece < route.pieces.size(), "a notice names piece", entry.piece);
      require(size_t(entry.lane) < kLanes, "a notice names lane", size_t(entry.lane));
      require(entry.start < entry.end, "a notice has no rows, from", entry.start);
      if (entry.lane != Lane::packed) continue;
      filled += Dense::slot_bytes(route.pieces[entry.piece].copy, entry.end - entry.start);
      require(filled <= ring.slot_bytes, "a frame overflows its slot, with bytes:", filled);
    }
    return notice;
  }
};

inline std::string pack_credit(uint64_t count) {
  return {reinterpret_cast<const char*>(&count), sizeof count};
}

inline uint64_t parse_credit(const std::string& bytes) {
  uint64_t count;
  require(bytes.size() == sizeof count, "a credit has the impossible size", bytes.size());
  std::memcpy(&count, bytes.data(), sizeof count);
  return count;
}

}  // namespace pdxfer
