// Carries block ids to the GPU. Its memory is fixed, since allocating can stall the whole device.
#pragma once

#include <cstring>
#include <utility>
#include <vector>

#include "cuda/runtime.h"

namespace pdxfer::cuda {

// Slots of pinned memory, each with a twin on the device. A slot is used again once the kernels
// that read it have finished.
class IdRing {
 public:
  static constexpr size_t kSlots = 128, kSlotBytes = 64 << 10;

  IdRing() : host_(allocate_pinned(kSlots * kSlotBytes)), twin_(try_allocate(kSlots * kSlotBytes)) {
    if (!twin_) throw NoRoom("The GPU has no 8 MiB to spare for block ids.");
    for (Event& event : released_) event = make_event();
  }

  // Where the GPU will find these ids after `upload`, or null if the slot is full.
  const void* add(const char* ids, size_t bytes) {
    for (const Entry& entry : entries_) {  // the layers of a request share their ids
      if (entry.ids == ids && entry.bytes == bytes) return twin_.get() + entry.offset;
    }
    if (filled_ + bytes > kSlotBytes) return nullptr;
    if (entries_.empty()) wait_for(released_[slot_]);
    const size_t offset = slot_ * kSlotBytes + filled_;
    std::memcpy(host_.get() + offset, ids, bytes);
    entries_.push_back({ids, bytes, offset});
    filled_ += (bytes + 7) / 8 * 8;
    return twin_.get() + offset;
  }

  void upload(cudaStream_t stream) {
    if (uploaded_ == filled_) return;
    const size_t offset = slot_ * kSlotBytes + uploaded_;
    check(cudaMemcpyAsync(twin_.get() + offset, host_.get() + offset, filled_ - uploaded_,
                          cudaMemcpyHostToDevice, stream),
          "upload block ids");
    uploaded_ = filled_;
  }

  // Goes on to the next slot. Every kernel that reads this one is in the stream.
  void release(cudaStream_t stream) {
    if (entries_.empty()) return;
    entries_.clear();
    filled_ = uploaded_ = 0;
    record(released_[std::exchange(slot_, (slot_ + 1) % kSlots)], stream);
  }

  // Waits until nothing reads the ring.
  ~IdRing() {
    for (const Event& event : released_) cudaEventSynchronize(event.get());
  }

 private:
  struct Entry {
    const char* ids;
    size_t bytes, offset;
  };

  PinnedBytes host_;
  DeviceBytes twin_;
  Event released_[kSlots];
  std::vector<Entry> entries_;
  size_t slot_ = 0, filled_ = 0, uploaded_ = 0;
};

}  // namespace pdxfer::cuda
