// What the transfer engine needs of the processor that copies a pool's bytes.
#pragma once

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

  // Makes the device current on this thread for good, which UCX needs in order to use its memory.
  virtual void adopt_thread() {}

  // Lets kernels that start from now on see what a network card has written to the device.
  virtual void admit_remote_writes() {}
};

}  // namespace pdxfer
