// What the transfer engine needs of the processor that copies a pool's bytes.
#pragma once

#include <stdexcept>

#include "plan.h"

namespace pdxfer {

// Whether the destination will be read again at once (a staging buffer) or much later (a pool).
enum class Reuse { soon, later };

class Executor {
 public:
  // Tickets count up from 1, and their copies finish in order.
  using Ticket = uint64_t;

  virtual ~Executor() = default;

  // Starts the copies. The plans' arrays are in host memory, and are not read after this returns.
  virtual Ticket submit(std::span<const CopyPlan> plans, Reuse reuse) = 0;

  // The newest ticket whose bytes every later reader sees, in any process. Never waits.
  virtual Ticket finished() = 0;

  // Whether the work before an event (a cudaEvent_t) is complete. Never waits.
  virtual bool has_fired(uint64_t event) = 0;

  // Whether submit() only starts the copies. Each start then has a fixed cost, and may have to wait
  // for the model's kernels, so callers should give it all that they have at once.
  virtual bool is_asynchronous() const { return false; }

  // Whether submit() answers a plan's SumRequest before it returns, and sum() may be called.
  virtual bool can_sum() const { return false; }

  // Answers each plan's SumRequest, and copies nothing.
  virtual void sum(std::span<const CopyPlan>) { throw std::logic_error("this device cannot sum"); }

  // Whether so many copies are unfinished that submit() might have to wait for one of them.
  virtual bool is_crowded() { return false; }

  // Makes the device current on this thread for good, which UCX needs in order to use its memory.
  virtual void adopt_thread() {}

  // Lets kernels that start from now on see what a network card has written to the device.
  virtual void admit_remote_writes() {}
};

}  // namespace pdxfer
