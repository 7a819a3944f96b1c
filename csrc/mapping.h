// Host memory on huge pages. Scattered blocks on small pages cost a TLB miss each, on both sides,
// and a peer that maps a pool would have to fill a page table entry for every 4 KiB of it.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

namespace pdxfer {

class Mapping {
 public:
  // Maps a file shared, or private zeroes if `fd` is -1, with every page in place. `fresh` says
  // that the file has no pages yet.
  Mapping(int fd, size_t size, bool fresh) : size_(size), reserved_size_(size + kHugePage) {
    reserved_ = map(nullptr, reserved_size_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    data_ = reserved_ + -reinterpret_cast<uintptr_t>(reserved_) % kHugePage;
    try {
      const int kind = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
      map(data_, size, PROT_READ | PROT_WRITE, kind | MAP_FIXED, fd);
      madvise(data_, size, MADV_HUGEPAGE);
      // After a fork, copy-on-write would part the memory from the devices that write into it.
      if (fd < 0) madvise(data_, size, MADV_DONTFORK);
      if (fd >= 0 && fresh) collapse();
      populate(fresh);
    } catch (...) {
      munmap(reserved_, reserved_size_);
      throw;
    }
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() {
    // A forked child may have a hole here, and may have filled it with memory of its own.
    if (getpid() == owner_) munmap(reserved_, reserved_size_);
  }

  uint8_t* data() const { return data_; }

 private:
  static constexpr size_t kPage = 4 << 10, kHugePage = 2 << 20;
  // From Linux 5.14 and 6.1. Older headers lack the names, and older kernels refuse them.
  static constexpr int kPopulateWrite = 23, kCollapse = 25;

  static uint8_t* map(void* at, size_t size, int protection, int flags, int fd) {
    void* mapped = mmap(at, size, protection, flags, fd, 0);
    if (mapped == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    return static_cast<uint8_t*>(mapped);
  }

  // Most systems give shared memory no huge pages unless asked this way, which needs one small page
  // in each to start from.
  void collapse() {
    for (size_t at = 0; at + kHugePage <= size_; at += kHugePage) {
      if (madvise(data_ + at, kPage, kPopulateWrite) || madvise(data_ + at, kHugePage, kCollapse)) {
        if (errno != EAGAIN) return;
      }
    }
  }

  void populate(bool fresh) {
    if (madvise(data_, size_, kPopulateWrite) == 0) return;
    if (errno != EINVAL) throw std::system_error(errno, std::generic_category(), "madvise");
    volatile uint8_t* bytes = data_;
    for (size_t at = 0; at < size_; at += kPage) {
      if (bytes[at] == 0 && fresh) bytes[at] = 0;
    }
  }

  const pid_t owner_ = getpid();
  const size_t size_, reserved_size_;
  uint8_t *reserved_, *data_;
};

}  // namespace pdxfer
