// The checksum of stored pages: XXH3-128 of some bytes, padded with zeros to whole KiB.
//
// The xxhash package has it too, but takes the GIL for each piece, and the tests compare the two.
// The padding spares us the specification's six other cases, which are for short inputs.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace pdxfer {

using Digest = std::array<char, 16>;  // in the canonical, big-endian form

class Checksum {
 public:
  static constexpr size_t kBlock = 1024;

  void add(const char* bytes, size_t count);
  void add_zeros(size_t count);
  // May be called once.
  Digest finish();

 private:
  void take(const char* block);

  std::array<uint64_t, 8> lanes_{0xc2b2ae3d,         0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f,
                                 0x165667b19e3779f9, 0x85ebca77c2b2ae63, 0x85ebca77,
                                 0x27d4eb2f165667c5, 0x9e3779b1};
  std::array<char, kBlock> block_;
  size_t waiting_ = 0;
  uint64_t blocks_ = 0;
};

}  // namespace pdxfer
