#include "cpu/simd.h"

#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace pdxfer {
namespace {

constexpr int64_t kLine = 64;
// Scattered runs defeat the hardware prefetcher, so the source is requested this far ahead.
constexpr int64_t kPrefetchBytes = 6144;

// So little is hashed at a time that the prefetches before it are still on their way meanwhile.
constexpr int64_t kSummedBytes = 512;

char* pointer(uint64_t address) { return reinterpret_cast<char*>(address); }

// A position in the sources of a list of runs, which moves a line at a time.
class Prefetcher {
 public:
  explicit Prefetcher(std::span<const Run> runs) : next_(runs.data()), last_(next_ + runs.size()) {
    for (int64_t ahead = 0; ahead < kPrefetchBytes; ahead += kLine) step();
  }

  void step() {
    if (at_ >= end_) {
      if (next_ == last_) return;
      at_ = next_->src - next_->src % kLine;
      end_ = next_->src + next_->bytes;
      // A line that is written only in part has to be read first.
      if (const uint64_t to = next_->dst; (to | next_->bytes) % kLine) {
        if (to % kLine) __builtin_prefetch(pointer(to), 1);
        if ((to + next_->bytes) % kLine) __builtin_prefetch(pointer(to + next_->bytes), 1);
      }
      ++next_;
    }
    __builtin_prefetch(pointer(at_));
    at_ += kLine;
  }

  // Steps over the rest of a run's lines, so that the distance stays the same.
  void finish(const Run& run, int64_t steps_taken) {
    const int64_t span = run.src % kLine + run.bytes;
    for (int64_t at = steps_taken * kLine; at < span; at += kLine) step();
  }

 private:
  const Run *next_, *last_;
  uint64_t at_ = 0, end_ = 0;
};

void copy_short(char* to, const char* from, int64_t bytes) {
  if (bytes == 4) {  // one scale
    std::memcpy(to, from, 4);
  } else if (bytes) {
    std::memcpy(to, from, bytes);
  }
}

// Only whole, aligned lines go through Line: a streaming store of part of a line is very slow.
template <void (*Line)(char*, const char*), bool kSums>
void copy_by_line(std::span<const Run> runs, Checksum* checksum) {
  Prefetcher prefetcher(runs);
  for (const Run& run : runs) {
    char* to = pointer(run.dst);
    const char* from = pointer(run.src);
    int64_t at = run.bytes < kLine ? run.bytes : -run.dst % kLine, summed = 0;
    copy_short(to, from, at);
    for (; at + kLine <= run.bytes; at += kLine) {
      prefetcher.step();
      Line(to + at, from + at);
      if (kSums && at - summed >= kSummedBytes) {
        checksum->add(from + summed, kSummedBytes);
        summed += kSummedBytes;
      }
    }
    if ((run.src | run.dst | run.bytes) % kLine) {
      prefetcher.finish(run, at / kLine);
      copy_short(to + at, from + at, run.bytes - at);
    }
    if (kSums) checksum->add(from + summed, run.bytes - summed);
  }
}

template <void (*Line)(char*, const char*)>
void copy_with(std::span<const Run> runs, Checksum* checksum) {
  checksum ? copy_by_line<Line, true>(runs, checksum) : copy_by_line<Line, false>(runs, nullptr);
}

void store(char* to, const char* from) { std::memcpy(to, from, kLine); }

void copy_portable(std::span<const Run> runs, Reuse, Checksum* checksum) {
  copy_with<store>(runs, checksum);
}

#if defined(__x86_64__)

[[gnu::target("avx2")]] void stream_avx2(char* to, const char* from) {
  const auto* halves = reinterpret_cast<const __m256i*>(from);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), _mm256_loadu_si256(halves));
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + 1, _mm256_loadu_si256(halves + 1));
}

[[gnu::target("avx512f")]] void stream_avx512(char* to, const char* from) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
}

[[gnu::target("avx512f")]] void store_avx512(char* to, const char* from) {
  _mm512_store_si512(to, _mm512_loadu_si512(from));
}

[[gnu::target("avx2"), gnu::flatten]] void copy_avx2(std::span<const Run> runs, Reuse reuse,
                                                     Checksum* checksum) {
  if (reuse == Reuse::soon) return copy_with<store>(runs, checksum);
  copy_with<stream_avx2>(runs, checksum);
  _mm_sfence();
}

[[gnu::target("avx512f"), gnu::flatten]] void copy_avx512(std::span<const Run> runs, Reuse reuse,
                                                          Checksum* checksum) {
  if (reuse == Reuse::soon) return copy_with<store_avx512>(runs, checksum);
  copy_with<stream_avx512>(runs, checksum);
  _mm_sfence();
}

#endif

}  // namespace

void sum_runs(std::span<const Run> runs, Checksum& checksum) {
  Prefetcher prefetcher(runs);
  for (const Run& run : runs) {
    for (int64_t at = 0; at < run.bytes; at += kSummedBytes) {
      const int64_t bytes = std::min(run.bytes - at, kSummedBytes);
      for (int64_t lines = bytes / kLine; lines > 0; --lines) prefetcher.step();
      checksum.add(pointer(run.src + at), bytes);
    }
    prefetcher.finish(run, run.bytes / kLine);
  }
}

const std::vector<SimdLevel>& simd_levels() {
  static const std::vector<SimdLevel> levels = [] {
    std::vector<SimdLevel> found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f"))
      found.push_back({"avx512", copy_avx512, xxh3::add_with_avx512});
    if (__builtin_cpu_supports("avx2")) found.push_back({"avx2", copy_avx2, xxh3::add_with_avx2});
#endif
    found.push_back({"portable", copy_portable, xxh3::add_portably});
    return found;
  }();
  return levels;
}

}  // namespace pdxfer
