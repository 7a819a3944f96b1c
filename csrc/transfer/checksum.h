// A checksum of a pool's rows that does not depend on its layout, block size or device.
#pragma once

#include "transfer/route.h"

namespace pdxfer {

class Checksummer {
 public:
  // `scratch` is host memory that the executor can write, or 0 to turn checksums off.
  Checksummer(Executor& executor, uint64_t scratch, int64_t scratch_bytes)
      : executor_(executor), scratch_(scratch), scratch_bytes_(scratch_bytes) {}

  // Of rows [start, end) of `view`, which is one side of `copy`. Always 0 when turned off.
  uint64_t sum(const TensorCopy& copy, const View& view, const BlockTable& table, int64_t start,
               int64_t end);

 private:
  Executor& executor_;
  uint64_t scratch_;
  int64_t scratch_bytes_;
  PlanList gather_;
};

}  // namespace pdxfer
