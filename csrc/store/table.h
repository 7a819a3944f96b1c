// A segment's table, and the header of a version 1 page. docs/format.md fixes their bytes.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "store/files.h"
#include "xxh3.h"

namespace pdxfer {

// Stored bytes are not what was written. The message says how.
struct Damaged : std::runtime_error {
  using runtime_error::runtime_error;
};

// The folder that names the pages of one fingerprint with the same layers and heads.
struct PageFolder {
  std::string fingerprint, suffix;

  // Where a page is named, below the folder `pages`.
  std::string name(const std::string& key) const;
  std::string version_1_name(const std::string& key) const;
  bool operator==(const PageFolder&) const = default;
};

// Says which pages a segment's data file has, one after the other.
struct Table {
  static constexpr size_t kMostPages = 128;

  std::string segment;
  PageFolder page_folder;
  uint64_t page_bytes = 0;
  std::vector<std::string> keys;
  std::vector<Digest> checksums;

  // Throws Damaged, or std::system_error.
  static Table read(const File& file);
  std::string encode() const;
  std::optional<size_t> slot_of(const std::string& key) const;
};

// The block that a version 1 file starts with.
struct Version1Header {
  std::string name;
  uint64_t page_bytes;
  Digest checksum;

  // Throws Damaged.
  static Version1Header decode(std::string_view block);
};

// Whether a name from a stored file is one that cannot lead out of its folder.
bool is_plain_name(std::string_view name);

}  // namespace pdxfer
