// One end of the data path between two ranks.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "transfer/channel.h"
#include "transfer/checksum.h"
#include "transfer/notice.h"

namespace pdxfer {

// What a link tells Python.
enum class EventKind {
  connected,  // both ends have heard from each other
  broken,     // the channel or the executor failed; the link does nothing more
  violated,   // the peer broke the protocol; likewise
  closed,     // this end touches no memory any more, and no network peer can through it
  stopped,    // this end has stopped reading or writing for a transfer, as it was told to
  landed,     // a layer that is watched, or the last one, is in place
  corrupt,    // the checksum of a piece differs
};

struct Event {
  EventKind kind;
  uint64_t link, leg;
  std::string text;
  uint32_t piece = 0;
};

// When a link that has nothing to do right now should be looked at again. Most urgent last.
enum class Urgency {
  asleep,    // at the channel's next event, or Python's
  napping,   // the same, and now and then: it waits for layers, whose caller is spared the waking
  imminent,  // at an event so near that sleeping would cost more than spinning
  polling,   // shortly: it waits for a device, which cannot wake the thread
};

struct LinkParts {
  Route route;
  Ring ring;
  SumKind sum;
  std::span<char>
      scratch;  // host memory for checksums, which holds at least a slot of a small ring
};

// Once the engine has it, only the engine's thread calls it, except for route().
class Link {
 public:
  Link(std::shared_ptr<Channel> channel, LinkParts parts, Executor& executor)
      : channel_(std::move(channel)),
        route_(std::move(parts.route)),
        ring_(parts.ring),
        executor_(executor),
        checksummer_(parts.sum, route_, ring_, executor, parts.scratch) {}
  virtual ~Link() = default;

  // Does a bounded amount of work, and returns whether there was any.
  virtual bool step() = 0;
  virtual Urgency urgency() const = 0;
  // Ends one transfer, and reports EventKind::stopped.
  virtual void stop(uint64_t leg) = 0;

  bool is_copying() { return executor_.finished() < last_ticket_; }
  Executor& executor() { return executor_; }
  Channel& channel() { return *channel_; }
  const Route& route() const { return route_; }
  std::vector<Event> take_events() { return std::exchange(events_, {}); }

 protected:
  void report(EventKind kind, uint64_t leg = 0, uint32_t piece = 0) {
    events_.push_back({kind, 0, leg, "", piece});
  }

  // Whether a submission now could hold up the engine's thread, and with it every other link.
  bool device_is_full() {
    if (!executor_.is_crowded()) return false;
    executor_.finished();
    return executor_.is_crowded();
  }

  // Returns a ticket that covers everything that this link has submitted.
  Executor::Ticket submit(PlanList& plans, Reuse reuse) {
    return last_ticket_ = std::max(last_ticket_, plans.submit(executor_, reuse));
  }

  const std::shared_ptr<Channel> channel_;
  const Route route_;
  const Ring ring_;
  Executor& executor_;
  Checksummer checksummer_;
  Executor::Ticket last_ticket_ = 0;

 private:
  std::vector<Event> events_;
};

}  // namespace pdxfer
