// The descriptors on which a role's messages and engine events arrive.
//
// Beside a thread that is busy in Python, whoever lets go of the GIL waits 5 ms to get it back. So
// a caller that waits or polls reads these descriptors itself, with calls that keep the GIL, and
// the control thread steps in only when no caller does.
#pragma once

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace pdxfer {

// The two wait_as methods run without the GIL. Callers of the others hold it, as their lock.
class Poller {
 public:
  using Clock = std::chrono::steady_clock;

  Poller() {
    try {
      epoll_fd_ = checked(epoll_create1(EPOLL_CLOEXEC));
      wake_fd_ = checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
      interrupt_fd_ = checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
      watch(wake_fd_);
    } catch (...) {
      close();
      throw;
    }
  }
  Poller(const Poller&) = delete;
  ~Poller() { close(); }

  // Readable whenever one of the watched descriptors is, so that an event loop can watch it.
  int fd() const { return epoll_fd_; }

  void watch(int fd) {
    epoll_event event{.events = EPOLLIN, .data = {.fd = fd}};
    checked(epoll_ctl(epoll_fd_, EPOLL_CTL_ADD, fd, &event));
  }

  void unwatch(int fd) { checked(epoll_ctl(epoll_fd_, EPOLL_CTL_DEL, fd, nullptr)); }

  // Makes fd() readable, for work that no descriptor announces.
  void wake() {
    if (wake_fd_ >= 0) eventfd_write(wake_fd_, 1);
  }

  // The watched descriptors that are readable. The caller must then read them all.
  std::vector<int> take_readable() {
    ++turns_;
    std::array<epoll_event, 256> events;
    std::vector<int> readable;
    for (int i = epoll_wait(epoll_fd_, events.data(), events.size(), 0); i-- > 0;) {
      if (const int fd = events[i].data.fd; fd == wake_fd_) {
        clear(fd);
      } else {
        readable.push_back(fd);
      }
    }
    return readable;
  }

  // For a caller that polls. A loop over a thousand requests makes only a few system calls.
  bool has_work() {
    const Clock::time_point now = Clock::now();
    if (now - last_look_.load() < kBetweenLooks) return false;
    last_look_ = now;
    return wait_for_work(now);
  }

  // For a caller that expects an answer very soon. It counts as polling.
  void wait_keeping_gil(Clock::time_point deadline) {
    if (epoll_fd_ < 0) return;
    last_look_ = deadline;
    wait_for_work(deadline);
    last_look_ = Clock::now();
  }

  // Counts the callers that wait on an event loop which watches fd().
  void add_loop_waiters(int count) { loop_waiters_ += count; }
  int loop_waiters() const { return loop_waiters_; }

  // Sleeps until there is work that no caller takes up, or until the deadline.
  void wait_as_control_thread(Clock::time_point deadline) {
    while (wait_for_work(deadline) && has_caller() && Clock::now() < deadline) {
      uint64_t turns;
      do {
        turns = turns_;
        std::this_thread::sleep_for(kLeftToCallers);
      } while (turns != turns_ && has_caller() && Clock::now() < deadline);
      // The caller's event loop may be stuck in a forward pass.
      if (wait_for_work(Clock::now())) return;
    }
  }

  // One blocked thread at a time may sleep here. It reads interrupts() before it tests its
  // condition, and is admitted only if nothing has interrupted since.
  uint64_t interrupts() const { return interrupts_; }
  bool admit_caller(uint64_t interrupts_seen) {
    return epoll_fd_ >= 0 && interrupts_seen == interrupts_ && !has_sleeper_.exchange(true);
  }

  // Sleeps until there is work, an interrupt or a signal, or until the deadline.
  void wait_as_admitted_caller(Clock::time_point deadline) {
    std::array<pollfd, 2> fds{{{epoll_fd_, POLLIN, 0}, {interrupt_fd_, POLLIN, 0}}};
    const timespec timeout = time_until(deadline);
    ppoll(fds.data(), fds.size(), &timeout, nullptr);
    if (fds[1].revents) clear(interrupt_fd_);
    last_look_ = Clock::now();
    has_sleeper_ = false;
  }

  void interrupt_caller() {
    ++interrupts_;
    if (has_sleeper_) eventfd_write(interrupt_fd_, 1);
  }

  // The control thread must have ended. May be called twice.
  void close() {
    interrupt_caller();
    while (has_sleeper_) std::this_thread::yield();
    for (int* fd : {&epoll_fd_, &wake_fd_, &interrupt_fd_}) {
      if (*fd >= 0) ::close(std::exchange(*fd, -1));
    }
  }

 private:
  static constexpr std::chrono::microseconds kBetweenLooks{5}, kLeftToCallers{1000};

  static int checked(int result) {
    if (result < 0) throw std::system_error(errno, std::generic_category());
    return result;
  }

  static void clear(int event_fd) {
    eventfd_t count;
    eventfd_read(event_fd, &count);
  }

  static timespec time_until(Clock::time_point deadline) {
    const int64_t left =
        std::max<int64_t>(std::chrono::nanoseconds(deadline - Clock::now()).count(), 0);
    return {left / 1'000'000'000, left % 1'000'000'000};
  }

  bool wait_for_work(Clock::time_point deadline) const {
    pollfd any{epoll_fd_, POLLIN, 0};
    const timespec timeout = time_until(deadline);
    return ppoll(&any, 1, &timeout, nullptr) > 0;
  }

  bool has_caller() const {
    return loop_waiters_ || has_sleeper_ || Clock::now() - last_look_.load() < kLeftToCallers;
  }

  int epoll_fd_ = -1, wake_fd_ = -1, interrupt_fd_ = -1;
  uint64_t interrupts_ = 0;
  std::atomic<uint64_t> turns_ = 0;
  std::atomic<int> loop_waiters_ = 0;
  std::atomic<bool> has_sleeper_ = false;
  std::atomic<Clock::time_point> last_look_{};
};

}  // namespace pdxfer
