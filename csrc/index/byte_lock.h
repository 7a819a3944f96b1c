// Locks on single bytes of a file. They belong to the open file, so the kernel drops them however
// their process ends, and they mean the same in every PID namespace.
#pragma once

#include <fcntl.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

namespace pdxfer {

// `kind` is F_RDLCK, F_WRLCK or F_UNLCK. Never waits: false means that another holder is in the
// way.
inline bool try_lock_byte(int fd, int64_t byte, short kind) {
  struct flock range{};
  range.l_type = kind;
  range.l_whence = SEEK_SET;
  range.l_start = byte;
  range.l_len = 1;
  if (fcntl(fd, F_OFD_SETLK, &range) == 0) return true;
  if (errno == EAGAIN || errno == EACCES) return false;
  throw std::system_error(errno, std::generic_category());
}

}  // namespace pdxfer
