// Tells what kind of memory an address is in, and how a kernel reaches it.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "cuda/runtime.h"

namespace pdxfer::cuda {

struct Place {
  bool host;
  uint64_t alias;  // the address that a kernel uses, or zero for pageable memory
};

inline Place ask_cuda_for_place(uint64_t address) {
  cudaPointerAttributes found;
  check(cudaPointerGetAttributes(&found, reinterpret_cast<void*>(address)), "look up an address");
  if (found.type == cudaMemoryTypeUnregistered) return {true, 0};
  if (found.type != cudaMemoryTypeHost) return {false, address};
  return {true, reinterpret_cast<uint64_t>(found.devicePointer)};
}

// A range that stays one kind of memory for as long as this object lives. A transfer names two
// addresses for each tensor of each layer, and this spares it a call of CUDA for each of them.
class KnownRange {
 public:
  KnownRange(int device, uint64_t address, uint64_t bytes) {
    const DeviceScope scope(device);
    const Range range{bytes, ask_cuda_for_place(address)};
    const std::lock_guard lock(all().mutex);
    entry_ = all().ranges.emplace(Start{device, address}, range);
  }
  KnownRange(const KnownRange&) = delete;
  ~KnownRange() {
    const std::lock_guard lock(all().mutex);
    all().ranges.erase(entry_);
  }

  static std::optional<Place> find(int device, uint64_t address) {
    const std::lock_guard lock(all().mutex);
    const auto after = all().ranges.upper_bound({device, address});
    if (after == all().ranges.begin()) return {};
    const auto& [start, range] = *std::prev(after);
    const uint64_t offset = address - start.second;
    if (start.first != device || offset >= range.bytes || !range.place.alias) return {};
    return Place{range.place.host, range.place.alias + offset};
  }

 private:
  using Start = std::pair<int, uint64_t>;  // with the device, since each may have its own aliases
  struct Range {
    uint64_t bytes;
    Place place;
  };
  struct All {
    std::mutex mutex;
    std::multimap<Start, Range> ranges;
  };

  // It is never destroyed, because ranges may outlive the statics when the process exits.
  static All& all() {
    static All* const ranges = new All;
    return *ranges;
  }

  std::multimap<Start, Range>::iterator entry_;
};

// The device must be current.
inline Place locate(int device, uint64_t address) {
  const std::optional<Place> known = KnownRange::find(device, address);
  return known ? *known : ask_cuda_for_place(address);
}

}  // namespace pdxfer::cuda
