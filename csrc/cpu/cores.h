// Parts two busy threads that the scheduler has put on one core.
//
// A thread tends to be woken on the core of its waker. Two threads that then take turns there run
// at half their speed, and the kernel may need longer than a request lasts to move one of them.
#pragma once

#include <sched.h>

namespace pdxfer {

// Moves this thread to another of the cores that it may use, if it has one. It stays free to
// return.
inline void leave_this_core() {
  cpu_set_t allowed;
  const int core = sched_getcpu();
  if (core < 0 || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace pdxfer
