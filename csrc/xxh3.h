// The checksum of stored pages and of transfers: XXH3-128 of some bytes, padded with zeros to whole
// KiB.
//
// The xxhash package has it too, but takes the GIL for each piece, and the tests compare the two.
// The padding spares us the specification's six other cases, which are for short inputs.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace pdxfer {
namespace xxh3 {

static_assert(std::endian::native == std::endian::little);

// The specification's default secret, and its places that each step reads.
inline constexpr uint64_t kSecret[] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af};
constexpr size_t kScrambleAt = 128, kLastStripeAt = 121, kLowHalfAt = 11, kHighHalfAt = 117;
constexpr size_t kStripe = 64, kStripesInBlock = 16;
constexpr uint64_t kPrime32 = 0x9e3779b1;
constexpr uint64_t kPrime1 = 0x9e3779b185ebca87, kPrime2 = 0xc2b2ae3d27d4eb4f;

using Lanes = std::array<uint64_t, 8>;

inline const char* secret(size_t offset) { return reinterpret_cast<const char*>(kSecret) + offset; }
inline const char* key_of(uint64_t stripe) { return secret(stripe % kStripesInBlock * 8); }

// The lanes are scrambled between blocks, and not after the last.
inline bool follows_block(uint64_t stripe) { return stripe % kStripesInBlock == 0 && stripe; }

inline uint64_t word(const char* at, size_t index) {
  uint64_t value;
  std::memcpy(&value, at + index * sizeof value, sizeof value);
  return value;
}

inline uint64_t product(const char* stripe, const char* key, size_t lane) {
  const uint64_t keyed = word(stripe, lane) ^ word(key, lane);
  return (keyed & 0xffffffff) * (keyed >> 32);
}

// What a device has just written is in no cache.
inline void prefetch(const char* stripe, uint64_t stripes_left) {
  constexpr size_t kAhead = 32;
  if (stripes_left > kAhead) __builtin_prefetch(stripe + kAhead * kStripe);
}

// Takes in the stripes numbered [at, end) of the input, which lie at `bytes`.
using AddStripes = void (*)(Lanes& lanes, const char* bytes, uint64_t at, uint64_t end);

inline void add_portably(Lanes& state, const char* bytes, uint64_t at, uint64_t end) {
  Lanes lanes = state;
  for (; at < end; ++at, bytes += kStripe) {
    prefetch(bytes, end - at);
    for (size_t lane = 0; follows_block(at) && lane < lanes.size(); ++lane) {
      lanes[lane] = (lanes[lane] ^ lanes[lane] >> 47 ^ word(secret(kScrambleAt), lane)) * kPrime32;
    }
    for (size_t lane = 0; lane < lanes.size(); ++lane) {
      lanes[lane] += product(bytes, key_of(at), lane) + word(bytes, lane ^ 1);
    }
  }
  state = lanes;
}

#if defined(__x86_64__)

// The compiler's vector types have every operator that is needed but the 32-bit multiplication.
using FourLanes = uint64_t __attribute__((vector_size(32), aligned(1), may_alias));
using EightLanes = uint64_t __attribute__((vector_size(64), aligned(1), may_alias));

[[gnu::target("avx2")]] inline void add_with_avx2(Lanes& state, const char* bytes, uint64_t at,
                                                  uint64_t end) {
  auto* stored = reinterpret_cast<FourLanes*>(state.data());
  FourLanes halves[] = {stored[0], stored[1]};
  for (; at < end; ++at, bytes += kStripe) {
    prefetch(bytes, end - at);
    for (int half = 0; half < 2; ++half) {
      FourLanes lanes = halves[half];
      if (follows_block(at)) {
        lanes ^= lanes >> 47 ^ reinterpret_cast<const FourLanes*>(secret(kScrambleAt))[half];
        lanes *= kPrime32;
      }
      const FourLanes value = reinterpret_cast<const FourLanes*>(bytes)[half];
      const FourLanes keyed = value ^ reinterpret_cast<const FourLanes*>(key_of(at))[half];
      halves[half] = lanes + (FourLanes(_mm256_mul_epu32(__m256i(keyed), __m256i(keyed >> 32))) +
                              FourLanes(_mm256_shuffle_epi32(__m256i(value), _MM_PERM_BADC)));
    }
  }
  stored[0] = halves[0];
  stored[1] = halves[1];
}

[[gnu::target("avx512f")]] inline void add_with_avx512(Lanes& state, const char* bytes, uint64_t at,
                                                       uint64_t end) {
  auto* stored = reinterpret_cast<EightLanes*>(state.data());
  EightLanes lanes = *stored;
  for (; at < end; ++at, bytes += kStripe) {
    prefetch(bytes, end - at);
    if (follows_block(at)) {
      lanes ^= lanes >> 47 ^ *reinterpret_cast<const EightLanes*>(secret(kScrambleAt));
      lanes *= kPrime32;
    }
    const EightLanes value = *reinterpret_cast<const EightLanes*>(bytes);
    const EightLanes keyed = value ^ *reinterpret_cast<const EightLanes*>(key_of(at));
    // The masks are full. GCC 12 warns of its own header in the forms that take none.
    lanes += EightLanes(_mm512_maskz_mul_epu32(0xff, __m512i(keyed), __m512i(keyed >> 32))) +
             EightLanes(_mm512_maskz_shuffle_epi32(0xffff, __m512i(value), _MM_PERM_BADC));
  }
  *stored = lanes;
}

#endif

inline AddStripes fastest() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) return add_with_avx512;
  if (__builtin_cpu_supports("avx2")) return add_with_avx2;
#endif
  return add_portably;
}

inline uint64_t merge(const Lanes& lanes, const char* key, uint64_t hash) {
  for (size_t lane = 0; lane < lanes.size(); lane += 2) {
    const auto wide =
        __uint128_t(lanes[lane] ^ word(key, lane)) * (lanes[lane + 1] ^ word(key, lane + 1));
    hash += uint64_t(wide) ^ uint64_t(wide >> 64);
  }
  hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
  return hash ^ hash >> 32;
}

}  // namespace xxh3

using Digest = std::array<char, 16>;  // in the canonical, big-endian form

class Checksum {
 public:
  static constexpr size_t kBlock = xxh3::kStripe * xxh3::kStripesInBlock;

  Checksum() = default;
  explicit Checksum(xxh3::AddStripes add_stripes) : add_stripes_(add_stripes) {}

  void add(const char* bytes, size_t count) {
    using xxh3::kStripe;
    if (const size_t waiting = length_ % kStripe) {
      const size_t taken = std::min(count, kStripe - waiting);
      std::memcpy(&last_stripe_[waiting], bytes, taken);
      length_ += taken, bytes += taken, count -= taken;
      if (length_ % kStripe) return;
      add_stripes_(lanes_, last_stripe_.data(), length_ / kStripe - 1, length_ / kStripe);
    }
    const size_t rest = count % kStripe, whole = count - rest;
    if (whole) {
      add_stripes_(lanes_, bytes, length_ / kStripe, (length_ + whole) / kStripe);
      std::memcpy(last_stripe_.data(), bytes + whole - kStripe, kStripe);
    }
    if (rest) std::memcpy(last_stripe_.data(), bytes + whole, rest);
    length_ += count;
  }

  void add_zeros(size_t count) {
    static constexpr std::array<char, kBlock> kZeros{};
    for (size_t step; (step = std::min(count, kBlock)); count -= step) add(kZeros.data(), step);
  }

  // May be called once.
  Digest finish() {
    using namespace xxh3;
    add_zeros(length_ ? -length_ % kBlock : kBlock);
    // The last stripe has a key of its own, and went in before it was known to be the last.
    for (size_t lane = 0; lane < lanes_.size(); ++lane) {
      lanes_[lane] += product(last_stripe_.data(), secret(kLastStripeAt), lane) -
                      product(last_stripe_.data(), key_of(kStripesInBlock - 1), lane);
    }
    const std::array big_endian{
        __builtin_bswap64(merge(lanes_, secret(kHighHalfAt), ~(length_ * kPrime2))),
        __builtin_bswap64(merge(lanes_, secret(kLowHalfAt), length_ * kPrime1))};
    return std::bit_cast<Digest>(big_endian);
  }

 private:
  alignas(64) xxh3::Lanes lanes_{0xc2b2ae3d,         0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f,
                                 0x165667b19e3779f9, 0x85ebca77c2b2ae63, 0x85ebca77,
                                 0x27d4eb2f165667c5, 0x9e3779b1};
  std::array<char, xxh3::kStripe> last_stripe_{};  // or as much of it as has come
  uint64_t length_ = 0;
  xxh3::AddStripes add_stripes_ = xxh3::fastest();
};

}  // namespace pdxfer
