// The copy kernel's arguments and its body. The body compiles for the host too, where the tests
// run it under sanitizers.
#pragma once

#include <cuda_runtime_api.h>

#include <bit>
#include <cstdint>

namespace pdxfer::cuda {

constexpr uint32_t kWarp = 32;
constexpr uint32_t kMostBlockThreads = 1024;

// Divides numbers under 2^31 by a multiplication (Granlund and Montgomery), since a GPU has no
// instruction that divides integers.
struct Divisor {
  uint32_t value, multiplier, shift;

  static Divisor by(uint32_t value) {
    const uint32_t shift = std::bit_width(value - 1);
    return {value, uint32_t((((uint64_t(1) << shift) - value) << 32) / value + 1), shift};
  }

  // Returns the remainder, and leaves the quotient in `number`.
  __host__ __device__ uint32_t split(uint32_t& number) const {
    const uint32_t quotient = (uint32_t(uint64_t(number) * multiplier >> 32) + number) >> shift;
    const uint32_t remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }

  bool operator==(const Divisor&) const = default;
};

// The source or the destination. Tokens count from the first that is copied.
struct Side {
  int64_t block_stride, token_stride, head_stride;
  const void* ids;  // in device memory; null stands for 0, 1, 2...
  Divisor block_size;
  uint32_t first_position;  // of token 0 in its block
  bool narrow;

  __host__ __device__ int64_t offset(uint32_t token, uint32_t head) const {
    uint32_t index = token + first_position;
    const uint32_t position = block_size.split(index);
    const int64_t block = !ids     ? index
                          : narrow ? static_cast<const int32_t*>(ids)[index]
                                   : static_cast<const int64_t*>(ids)[index];
    return block * block_stride + position * token_stride + head * head_stride;
  }

  bool operator==(const Side&) const = default;
};

// All of a tensor's copy but its two addresses, so that layers share one. Rows count through a
// group of tokens, then heads, then groups. A unit is one access of `width` bytes, and a tile is
// the rows that a warp takes at a time.
struct Shape {
  Side src, dst;
  Divisor row_units, group_tokens, heads;
  uint32_t tokens, width, tile_rows;

  bool operator==(const Shape&) const = default;
};

// One row of the pointer table.
struct Task {
  uint64_t src, dst;
  uint32_t first_tile, shape;
};

// Passed by value, so that the table needs no upload.
struct Launch {
  static constexpr uint32_t kMostShapes = 32, kMostTasks = 384;

  uint32_t shape_count, task_count, tiles;
  Shape shapes[kMostShapes];
  Task tasks[kMostTasks];
};

// Starts the kernel. `block_threads` is a multiple of kWarp, and `unroll` is 1, 2, 4 or 8.
cudaError_t launch_copy(const Launch& launch, uint32_t blocks, uint32_t block_threads,
                        uint32_t unroll, cudaStream_t stream);

// Each byte is touched once, so it bypasses L1, which belongs to the model and the block ids.
template <class Unit>
__host__ __device__ Unit load(uint64_t address) {
#ifdef __CUDA_ARCH__
  Unit unit;
  if constexpr (sizeof(Unit) == 16) {
    asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(unit.x), "=r"(unit.y), "=r"(unit.z), "=r"(unit.w)
                 : "l"(address));
  } else {
    unit = __ldcg(reinterpret_cast<const Unit*>(address));
  }
  return unit;
#else
  return *reinterpret_cast<const Unit*>(address);
#endif
}

template <class Unit>
__host__ __device__ void store(uint64_t address, Unit unit) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Unit) == 16) {
    asm volatile("st.global.L1::no_allocate.v4.b32 [%4], {%0, %1, %2, %3};" ::"r"(unit.x),
                 "r"(unit.y), "r"(unit.z), "r"(unit.w), "l"(address));
  } else {
    __stcg(reinterpret_cast<Unit*>(address), unit);
  }
#else
  *reinterpret_cast<Unit*>(address) = unit;
#endif
}

// Where a row is on each side, or zeros if it is past the last token.
struct Row {
  uint64_t src, dst;
};

__host__ __device__ inline Row find_row(const Task& task, const Shape& shape, uint32_t row) {
  const uint32_t in_group = shape.group_tokens.split(row);
  const uint32_t head = shape.heads.split(row);
  const uint32_t token = row * shape.group_tokens.value + in_group;
  if (token >= shape.tokens) return {};
  return {task.src + shape.src.offset(token, head), task.dst + shape.dst.offset(token, head)};
}

// Finding a row takes a hundred instructions, too many for each access of so few SMs. So each lane
// finds one row, and the others ask it: all 32 must call `src` and `dst` together.
class Tile {
 public:
#ifdef __CUDA_ARCH__
  __device__ Tile(const Task& task, const Shape& shape, uint32_t first_row, uint32_t lane)
      : own_(find_row(task, shape, first_row + lane)) {}
  __device__ uint64_t src(uint32_t row) const { return __shfl_sync(~0u, own_.src, row); }
  __device__ uint64_t dst(uint32_t row) const { return __shfl_sync(~0u, own_.dst, row); }

 private:
  Row own_;
#else
  // On the host, lane 0 runs first and finds the rows of all.
  Tile(const Task& task, const Shape& shape, uint32_t first_row, uint32_t lane) {
    for (uint32_t row = 0; lane == 0 && row < kWarp; ++row) {
      rows_[row] = find_row(task, shape, first_row + row);
    }
  }
  uint64_t src(uint32_t row) const { return rows_[row % kWarp].src; }
  uint64_t dst(uint32_t row) const { return rows_[row % kWarp].dst; }

 private:
  static inline thread_local Row rows_[kWarp];
#endif
};

// Neighbouring lanes move neighbouring units. A step makes all its loads before its first store,
// because a few SMs fill PCIe only with many reads in flight.
template <class Unit, uint32_t kUnroll>
__host__ __device__ void copy_rows(const Tile& tile, Divisor row_units, uint32_t rows,
                                   uint32_t lane) {
#ifdef __CUDA_ARCH__
#pragma unroll 1  // kUnroll alone decides
#endif
  for (uint32_t first = 0; first < rows * row_units.value; first += kWarp * kUnroll) {
    Unit units[kUnroll] = {};
    for (uint32_t at = 0; at < kUnroll; ++at) {
      uint32_t row = first + at * kWarp + lane;
      const uint32_t column = row_units.split(row);
      const uint64_t src = tile.src(row);
      if (src && row < rows) units[at] = load<Unit>(src + column * sizeof(Unit));
    }
    for (uint32_t at = 0; at < kUnroll; ++at) {
      uint32_t row = first + at * kWarp + lane;
      const uint32_t column = row_units.split(row);
      const uint64_t dst = tile.dst(row);
      if (dst && row < rows) store(dst + column * sizeof(Unit), units[at]);
    }
  }
}

// The last task that starts at or before a tile, given an earlier one.
__host__ __device__ inline uint32_t find_task(const Launch& launch, uint32_t tile, uint32_t low) {
  uint32_t high = launch.task_count;
  if (low + 1 == high || tile < launch.tasks[low + 1].first_tile) return low;
  while (high - low > 1) {
    const uint32_t middle = (low + high) / 2;
    (launch.tasks[middle].first_tile <= tile ? low : high) = middle;
  }
  return low;
}

// One thread's work. `for_each_lane(f)` calls f with this thread's lane, or on the host with each.
template <uint32_t kUnroll, class ForEachLane>
__host__ __device__ void copy_tiles(const Launch& launch, uint32_t warp, uint32_t warps,
                                    ForEachLane for_each_lane) {
  uint32_t index = 0;
  for (uint32_t number = warp; number < launch.tiles; number += warps) {
    index = find_task(launch, number, index);
    const Task& task = launch.tasks[index];
    const Shape& shape = launch.shapes[task.shape];
    for_each_lane([&](uint32_t lane) {
      const uint32_t rows = shape.tile_rows;
      const Tile tile(task, shape, (number - task.first_tile) * rows, lane);
      if (shape.width == 16) {
        copy_rows<uint4, kUnroll>(tile, shape.row_units, rows, lane);
      } else if (shape.width == 8) {
        copy_rows<uint2, kUnroll>(tile, shape.row_units, rows, lane);
      } else if (shape.width == 4) {
        copy_rows<uint32_t, kUnroll>(tile, shape.row_units, rows, lane);
      } else if (shape.width == 2) {
        copy_rows<uint16_t, kUnroll>(tile, shape.row_units, rows, lane);
      } else {
        copy_rows<uint8_t, kUnroll>(tile, shape.row_units, rows, lane);
      }
    });
  }
}

}  // namespace pdxfer::cuda
