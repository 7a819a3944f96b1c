// Copies runs with the widest instructions that this processor has.
#pragma once

#include <string>
#include <vector>

#include "executor.h"
#include "xxh3.h"

namespace pdxfer {

// With Reuse::later the stores bypass the cache; they are fenced before it returns. Unless
// `checksum` is null, the sources are added to it on the way.
using CopyRuns = void (*)(std::span<const Run> runs, Reuse reuse, Checksum* checksum);

// Adds the sources to the checksum, and copies nothing.
void sum_runs(std::span<const Run> runs, Checksum& checksum);

struct SimdLevel {
  std::string name;
  CopyRuns copy;
  xxh3::AddStripes add_stripes;
};

// Those that this processor can run, best first. The last is "portable".
const std::vector<SimdLevel>& simd_levels();

}  // namespace pdxfer
