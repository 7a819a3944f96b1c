// UCX opens a socket for a moment whenever a TCP connection ends, and aborts the process if it
// cannot. So a few descriptors are kept back for it, for when the process has reached its limit.
#pragma once

#include <sys/eventfd.h>
#include <sys/socket.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <mutex>

#include "ucx/imports.h"

namespace pdxfer {

// The spares belong to the whole process, and are kept for as long as any of these objects lives.
class SpareDescriptors {
 public:
  SpareDescriptors() {
    static std::once_flag replaced;
    std::call_once(replaced,
                   [] { Imports(ucs_status_string).redirect("socket", open_socket, libc_); });
    ++users_;
    refill();
  }
  SpareDescriptors(const SpareDescriptors&) = delete;
  ~SpareDescriptors() {
    if (--users_ == 0) {
      while (give_one_up()) continue;
    }
  }

  // Replaces those that have been used, as far as the limit allows.
  void refill() const {
    for (std::atomic<int>& spare : spares_) {
      if (spare >= 0) continue;
      if (const int other = spare.exchange(eventfd(0, EFD_CLOEXEC)); other >= 0) close(other);
    }
  }

 private:
  static bool give_one_up() {
    for (std::atomic<int>& spare : spares_) {
      if (const int fd = spare.exchange(-1); fd >= 0) return close(fd) == 0;
    }
    return false;
  }

  // It tries again with each spare, since another thread may take the descriptor that it freed.
  static int open_socket(int domain, int type, int protocol) {
    int fd;
    while ((fd = libc_(domain, type, protocol)) < 0 && errno == EMFILE && give_one_up()) continue;
    return fd;
  }

  static inline int (*libc_)(int, int, int) = nullptr;
  static inline std::atomic<int> users_ = 0;
  static inline std::array<std::atomic<int>, 4> spares_{-1, -1, -1, -1};
};

}  // namespace pdxfer
