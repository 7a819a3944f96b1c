#include "transfer/engine.h"

#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <random>
#include <system_error>

#include "cpu/cores.h"

namespace pdxfer {
namespace {

// Only in mid-stream. It outlasts the gap between two batches: a thread that sleeps there tends to
// be woken on the core of the peer that is sending to it.
constexpr double kSpinSeconds = 1e-3;
// Waking a thread costs tens of microseconds, which a forward pass should not pay at each layer.
// After a pause this long it can afford to.
constexpr double kNapForSeconds = 0.25;
constexpr timespec kNoWait{}, kDevicePoll{0, 20'000}, kNap{0, 250'000};
constexpr uint64_t kWakeTag = 0;  // links are numbered from 1

int checked(int result) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), "the transfer engine");
  return result;
}

void watch(int epoll_fd, int fd, uint64_t tag) {
  epoll_event event{.events = EPOLLIN, .data = {.u64 = tag}};
  checked(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event));
}

// A yield that lasts means that another thread is busy on this core, most likely the peer's engine.
// That one sees the same, so chance decides which of the two leaves.
void yield_or_move() {
  constexpr double kLongYieldSeconds = 20e-6;
  thread_local std::minstd_rand chance(std::random_device{}());
  const double before = now();
  std::this_thread::yield();
  if (now() - before > kLongYieldSeconds && chance() % 4 == 0) leave_this_core();
}

void clear(int event_fd) {
  eventfd_t count;
  eventfd_read(event_fd, &count);
}

}  // namespace

Engine::Engine()
    : epoll_fd_(checked(epoll_create1(EPOLL_CLOEXEC))),
      wake_fd_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))),
      events_fd_(checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) {
  watch(epoll_fd_, wake_fd_, kWakeTag);
  thread_ = std::thread([this] { run(); });
}

Engine::~Engine() {
  shut_down();
  close_descriptors();
}

void Engine::close_descriptors() {
  for (int* fd : {&epoll_fd_, &wake_fd_, &events_fd_}) {
    if (*fd >= 0) ::close(std::exchange(*fd, -1));
  }
}

// A failure ends one link, never the thread.
template <class Action>
bool Engine::guarded(uint64_t id, Slot& slot, Action&& action) {
  if (slot.broken) return false;
  bool worked = true;
  Event failure{EventKind::broken, id, 0, ""};
  try {
    worked = action(*slot.link);
  } catch (const std::exception& error) {
    if (dynamic_cast<const PeerFault*>(&error)) failure.kind = EventKind::violated;
    failure.text = error.what();
    halt(slot);
  }
  for (Event& event : slot.link->take_events()) {
    event.link = id;
    publish(std::move(event));
  }
  if (slot.broken) publish(std::move(failure));
  if (worked) slot.armed = false;
  return worked;
}

void Engine::halt(Slot& slot) {
  if (std::exchange(slot.broken, true)) return;
  epoll_ctl(epoll_fd_, EPOLL_CTL_DEL, slot.link->channel().fd(), nullptr);
}

uint64_t Engine::add(std::shared_ptr<Link> link) {
  const uint64_t id = ++last_link_;
  enqueue([this, id, link] {
    guarded(id, slots_[id] = {link}, [&](Link& added) {
      added.executor().adopt_thread();
      watch(epoll_fd_, added.channel().fd(), id);
      return true;
    });
  });
  return id;
}

void Engine::post(uint64_t link, std::function<void(Link&)> action) {
  enqueue([this, link, action = std::move(action)] {
    if (const auto found = slots_.find(link); found != slots_.end()) {
      guarded(link, found->second, [&](Link& target) { return action(target), true; });
    }
  });
}

void Engine::close(uint64_t link) {
  enqueue([this, link] {
    if (const auto found = slots_.find(link); found != slots_.end()) found->second.closing = true;
  });
}

void Engine::shut_down() {
  if (!thread_.joinable()) return;
  enqueue([this] {
    running_ = false;
    for (auto& [id, slot] : slots_) slot.closing = true;
  });
  thread_.join();
}

void Engine::enqueue(std::function<void()> command) {
  {
    std::lock_guard lock(mutex_);
    commands_.push_back(std::move(command));
  }
  wake();
}

void Engine::wake() {
  changed_ = true;
  if (phase_.exchange(Phase::awake) != Phase::awake) eventfd_write(wake_fd_, 1);
}

void Engine::hint() {
  changed_ = true;
  if (phase_ == Phase::asleep) wake();
}

void Engine::hurry() {
  if (changed_) wake();
}

void Engine::publish(Event event) {
  std::unique_lock lock(mutex_);
  events_.push_back(std::move(event));
  const bool first = events_.size() == 1;
  lock.unlock();
  if (first) eventfd_write(events_fd_, 1);
}

std::vector<Event> Engine::take_events() {
  clear(events_fd_);
  std::lock_guard lock(mutex_);
  return std::exchange(events_, {});
}

void Engine::run() {
  pthread_setname_np(pthread_self(), "pdxfer-engine");
  while (running_ || !slots_.empty()) {
    if (turn()) {
      last_work_ = now();
      if (slots_.size() > 1) poll(&kNoWait);
    } else {
      rest();
    }
  }
  closings_.clear();  // waits for each
}

bool Engine::turn() {
  changed_ = false;
  bool worked = false;
  for (auto& [id, slot] : slots_) {
    if (slot.armed) continue;
    worked |= guarded(id, slot, [](Link& link) { return link.channel().progress(); });
  }
  // Between the two loops, so that a grant is open before a notice that answers it is read.
  worked |= run_commands();
  worked |= finish_closing();
  for (auto& [id, slot] : slots_) {
    worked |= guarded(id, slot, [](Link& link) { return link.step(); });
  }
  return worked;
}

bool Engine::run_commands() {
  std::unique_lock lock(mutex_);
  const std::vector<std::function<void()>> commands = std::exchange(commands_, {});
  lock.unlock();
  for (const auto& command : commands) command();
  return !commands.empty();
}

bool Engine::finish_closing() {
  return std::erase_if(slots_, [this](auto& item) {
    Slot& slot = slots_.at(item.first);
    if (!slot.closing) return false;
    halt(slot);
    try {
      if (slot.link->is_copying()) return false;
    } catch (const std::exception&) {
      // A device that has failed runs nothing more.
    }
    close_elsewhere(item.first, std::move(slot.link));
    return true;
  });
}

// Destroying a worker on an RDMA card takes firmware commands and unpinning, during which the other
// links must keep moving.
void Engine::close_elsewhere(uint64_t id, std::shared_ptr<Link> link) {
  auto close_link = [this, id, link]() mutable {
    try {
      link->executor().adopt_thread();
    } catch (const std::exception&) {
      // The channel must close even if the device has failed.
    }
    std::exchange(link, nullptr)->channel().close();
    publish({EventKind::closed, id, 0, ""});
  };
  std::erase_if(closings_, [](const std::future<void>& closing) {
    return closing.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  try {
    closings_.push_back(std::async(std::launch::async, close_link));
  } catch (const std::system_error&) {
    close_link();  // There is no thread to spare.
  }
}

void Engine::rest() {
  Urgency urgency = Urgency::asleep;
  bool has_socket_threads = false;
  for (auto& [id, slot] : slots_) {
    if (slot.closing) urgency = Urgency::polling;
    if (!slot.broken) urgency = std::max(urgency, slot.link->urgency());
    if (!slot.broken) has_socket_threads |= slot.link->channel().width() > 1;
  }
  const double idle = now() - last_work_;
  if (urgency >= Urgency::imminent && idle < kSpinSeconds) {
    // Threads that share a link's sockets are meant to take turns with this one.
    has_socket_threads ? std::this_thread::yield() : yield_or_move();
    if (slots_.size() > 1) poll(&kNoWait);
    return;
  }
  bool has_news = false;
  for (auto& [id, slot] : slots_) {
    if (slot.armed || slot.broken) continue;
    slot.armed = true;
    has_news |= guarded(id, slot, [](Link& link) { return !link.channel().arm(); });
  }
  const timespec* timeout = nullptr;
  if (urgency >= Urgency::napping && idle < kNapForSeconds) timeout = &kNap;
  if (urgency == Urgency::polling) timeout = &kDevicePoll;
  phase_ = timeout ? Phase::napping : Phase::asleep;
  poll(has_news || changed_ ? &kNoWait : timeout);
  phase_ = Phase::awake;
}

// Waits for an event, and wakes the links that have one.
void Engine::poll(const timespec* timeout) {
  if (timeout && timeout->tv_nsec) {  // epoll_wait counts in milliseconds
    pollfd any{epoll_fd_, POLLIN, 0};
    ppoll(&any, 1, timeout, nullptr);
  }
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(epoll_fd_, events.data(), events.size(), timeout ? 0 : -1);
  for (int i = 0; i < count; ++i) {
    const uint64_t tag = events[i].data.u64;
    if (tag == kWakeTag) {
      clear(wake_fd_);
    } else {
      slots_.at(tag).armed = false;
    }
  }
}

}  // namespace pdxfer
