// The thread that drives all of a role's links. It never takes the GIL, so layers keep moving, and
// peers keep getting answers, whatever Python is doing.
#pragma once

#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "transfer/link.h"

namespace pdxfer {

// Every method may be called from any thread, and returns at once, except shut_down().
class Engine {
 public:
  Engine();
  ~Engine();

  // Returns the link's number in events and in the calls below.
  uint64_t add(std::shared_ptr<Link> link);
  // Runs `action` on the engine's thread, unless the link has broken or closed by then.
  void post(uint64_t link, std::function<void(Link&)> action);
  // Reports EventKind::closed.
  void close(uint64_t link);
  // Has the links look again, after a Source changed: within a nap, and usually at no cost.
  void hint();
  // Cuts a nap short, if there is a hint that the links have not seen.
  void hurry();
  // Closes the remaining links and ends the thread.
  void shut_down();
  // For after shut_down(), since old requests keep the engine itself alive. No other thread may be
  // in a call, which holding the GIL ensures. Later calls do nothing.
  void close_descriptors();

  // Readable while there are events.
  int events_fd() const { return events_fd_; }
  std::vector<Event> take_events();

 private:
  struct Slot {
    std::shared_ptr<Link> link;
    bool armed = false, broken = false, closing = false;
  };

  enum class Phase { awake, napping, asleep };

  void wake();
  void run();
  bool turn();
  bool run_commands();
  bool finish_closing();
  void close_elsewhere(uint64_t id, std::shared_ptr<Link> link);
  void rest();
  void poll(const timespec* timeout);
  void enqueue(std::function<void()> command);
  void publish(Event event);
  void halt(Slot& slot);
  template <class Action>
  bool guarded(uint64_t id, Slot& slot, Action&& action);

  int epoll_fd_, wake_fd_, events_fd_;
  std::atomic<uint64_t> last_link_ = 0;
  std::atomic<bool> changed_ = false;
  std::atomic<Phase> phase_ = Phase::awake;
  std::mutex mutex_;
  std::vector<std::function<void()>> commands_;
  std::vector<Event> events_;

  std::map<uint64_t, Slot> slots_;
  std::vector<std::future<void>> closings_;
  bool running_ = true;
  double last_work_ = 0;
  std::thread thread_;
};

}  // namespace pdxfer
