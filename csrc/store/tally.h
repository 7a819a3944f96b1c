// The running total of a store's bytes, in a small file that all its processes share.
//
// The total spares a writer from listing the store. It can drift: after a kill, after a power cut,
// and between hosts that do not see each other's locks. Segments::recount() sets it right, so
// nothing but the cap's precision depends on this file or its lock.
#pragma once

#include <string>

#include "store/files.h"

namespace pdxfer {

struct Totals {
  uint64_t identity;  // differs once the file has been made anew
  uint64_t booked;
  // These only grow. They tell a recount how much has changed while it was listing.
  uint64_t added, removed;
  uint64_t counted_at;  // 0 before the first recount
  uint64_t added_at_count;

  void add(uint64_t bytes);
  void remove(uint64_t bytes);
};

// Has the file's lock while it exists.
class Tally : public Totals {
 public:
  explicit Tally(const std::string& root);
  ~Tally();
  void save();

 private:
  File file_;
};

}  // namespace pdxfer
