// Decode's end of a link: checks notices, scatters packed frames, and counts what has landed.
#pragma once

#include <deque>
#include <optional>
#include <unordered_map>

#include "transfer/grant.h"
#include "transfer/link.h"

namespace pdxfer {

class Receiver final : public Link {
 public:
  Receiver(std::shared_ptr<Channel> channel, LinkParts parts, Executor& executor,
           uint64_t ring_address, bool ring_on_gpu)
      : Link(std::move(channel), std::move(parts), executor),
        ring_address_(ring_address),
        ring_on_gpu_(ring_on_gpu) {}

  void start(std::shared_ptr<Grant> grant);
  void stop(uint64_t leg) override;
  bool step() override;
  Urgency urgency() const override;

 private:
  // A notice that has been checked, and whose frame is on its way. It has no grant if that was
  // revoked.
  struct Admitted {
    Notice notice;
    std::shared_ptr<Grant> grant;
    PlanList scatters;
    Channel::Ticket frame;
  };
  // The same, while its frame is being scattered.
  struct Landing {
    Notice notice;
    std::shared_ptr<Grant> grant;
    Executor::Ticket ticket;
  };
  struct Stopping {
    uint64_t leg;
    Executor::Ticket ticket;
  };

  void sort_inbox();
  bool admit_arrived();
  bool has_whole_frame() const;
  bool scatter_frames();
  bool finish_copies();
  void land(const Notice& notice, Grant& grant);

  const uint64_t ring_address_;
  const bool ring_on_gpu_;
  std::unordered_map<uint64_t, std::shared_ptr<Grant>> grants_;
  std::array<std::optional<Notice>, kWindow> arrived_;
  std::deque<Admitted> awaiting_frames_;
  std::deque<Landing> landings_;
  std::deque<Stopping> stoppings_;
  PlanList scatters_;
  uint64_t admitted_ = 0, finished_ = 0, credited_ = 0;
  bool in_stream_ = false;  // a request is partly here, on a lane that needs this thread
};

}  // namespace pdxfer
