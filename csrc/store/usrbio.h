// Channels that move bytes through 3FS's USRBIO. hf3fs.py loads the library and makes the rings.
#pragma once

#include <ctime>
#include <shared_mutex>

#include "store/channel.h"

namespace pdxfer {

// The functions of hf3fs_usrbio.h that do I/O, and the memory that 3FS can reach.
class Usrbio {
 public:
  // `library` is a handle from dlopen.
  Usrbio(void* library, double timeout);
  void add_iov(const void* iov, const char* base, size_t bytes);
  // The buffer must lie in an Iov, and the ring must have room for `entries` I/Os. The channel
  // must not outlive this object.
  std::unique_ptr<Channel> channel(const void* ring, int entries, char* buffer);

 private:
  class Ring;
  struct Completion {
    int32_t index, reserved;
    int64_t result;
    uintptr_t userdata;
  };
  struct Iov {
    const void* iov;
    const char* base;
    size_t bytes;
  };

  const void* iov_of(const char* address, size_t bytes) const;

  int (*reg_fd_)(int fd, uint64_t flags);
  void (*dereg_fd_)(int fd);
  int (*prep_io_)(const void* ring, const void* iov, bool read, void* address, int fd,
                  size_t offset, uint64_t bytes, uintptr_t userdata);
  int (*submit_ios_)(const void* ring);
  int (*wait_for_ios_)(const void* ring, Completion* results, int room, int least,
                       const timespec* deadline);
  const uint64_t timeout_;
  mutable std::shared_mutex mutex_;
  std::vector<Iov> iovs_;
};

}  // namespace pdxfer
