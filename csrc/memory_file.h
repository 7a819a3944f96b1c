// Files in memory (memfds), which another process can map. These calls are made here, and by
// number, because a Python or a C library that was built for old systems has no names for them.
#pragma once

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace pdxfer::memory_file {

// From Linux 3.17, and the same on every processor.
constexpr unsigned kCloseOnExec = 1, kAllowSealing = 2;
constexpr int kAddSeals = 1033, kGetSeals = 1034, kSealShrink = 2;

inline int checked(long result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
  return int(result);
}

// Returns the descriptor of an empty file that can grow and never shrink. If it could shrink, its
// owner could crash a peer that is copying into it.
inline int create(const char* name) {
  const int fd = checked(syscall(SYS_memfd_create, name, kCloseOnExec | kAllowSealing), "memfd");
  try {
    checked(fcntl(fd, kAddSeals, kSealShrink), "fcntl");
  } catch (...) {
    close(fd);
    throw;
  }
  return fd;
}

inline bool can_shrink(int fd) { return !(checked(fcntl(fd, kGetSeals), "fcntl") & kSealShrink); }

}  // namespace pdxfer::memory_file
