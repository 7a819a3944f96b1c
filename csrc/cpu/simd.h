// Copies runs with the widest instructions that this processor has.
#pragma once

#include <string>
#include <vector>

#include "executor.h"

namespace pdxfer {

// With Reuse::later the stores bypass the cache; they are fenced before it returns.
using CopyRuns = void (*)(std::span<const Run> runs, Reuse reuse);

struct SimdLevel {
  std::string name;
  CopyRuns copy;
};

// Those that this processor can run, best first. The last is "portable".
const std::vector<SimdLevel>& simd_levels();

}  // namespace pdxfer
