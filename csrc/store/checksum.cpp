#include "store/checksum.h"

#include <algorithm>
#include <bit>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace pdxfer {
namespace {

static_assert(std::endian::native == std::endian::little);

// The specification's default secret, and its places that each step reads.
constexpr uint64_t kSecret[] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af};
constexpr size_t kScrambleAt = 128, kLastStripeAt = 121, kLowHalfAt = 11, kHighHalfAt = 117;
constexpr size_t kStripe = 64, kStripes = Checksum::kBlock / kStripe;
constexpr uint64_t kPrime32 = 0x9e3779b1;
constexpr uint64_t kPrime1 = 0x9e3779b185ebca87, kPrime2 = 0xc2b2ae3d27d4eb4f;

using Lanes = std::array<uint64_t, 8>;

const char* secret(size_t offset) { return reinterpret_cast<const char*>(kSecret) + offset; }

uint64_t word(const char* at, size_t index) {
  uint64_t value;
  std::memcpy(&value, at + index * sizeof value, sizeof value);
  return value;
}

void add_stripe(Lanes& lanes, const char* stripe, const char* key) {
  for (size_t lane = 0; lane < lanes.size(); ++lane) {
    const uint64_t value = word(stripe, lane), keyed = value ^ word(key, lane);
    lanes[lane ^ 1] += value;
    lanes[lane] += (keyed & 0xffffffff) * (keyed >> 32);
  }
}

void scramble(Lanes& lanes) {
  for (size_t lane = 0; lane < lanes.size(); ++lane) {
    lanes[lane] = (lanes[lane] ^ lanes[lane] >> 47 ^ word(secret(kScrambleAt), lane)) * kPrime32;
  }
}

void add_block_portably(Lanes& lanes, const char* block) {
  for (size_t at = 0; at < kStripes; ++at) add_stripe(lanes, block + at * kStripe, secret(at * 8));
}

#if defined(__x86_64__)
[[gnu::target("avx2")]] void add_block_with_avx2(Lanes& lanes, const char* block) {
  auto* state = reinterpret_cast<__m256i*>(lanes.data());
  __m256i halves[] = {_mm256_loadu_si256(state), _mm256_loadu_si256(state + 1)};
  for (size_t at = 0; at < kStripes; ++at) {
    const auto* stripe = reinterpret_cast<const __m256i*>(block + at * kStripe);
    const auto* key = reinterpret_cast<const __m256i*>(secret(at * 8));
    // What a device has just written is in no cache.
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(stripe) + 2048));
    for (int half = 0; half < 2; ++half) {
      const __m256i value = _mm256_loadu_si256(stripe + half);
      const __m256i keyed = _mm256_xor_si256(value, _mm256_loadu_si256(key + half));
      const __m256i product = _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32));
      const __m256i swapped = _mm256_shuffle_epi32(value, _MM_SHUFFLE(1, 0, 3, 2));
      halves[half] = _mm256_add_epi64(halves[half], _mm256_add_epi64(product, swapped));
    }
  }
  _mm256_storeu_si256(state, halves[0]);
  _mm256_storeu_si256(state + 1, halves[1]);
}
#endif

void add_block(Lanes& lanes, const char* block) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return add_block_with_avx2(lanes, block);
#endif
  add_block_portably(lanes, block);
}

uint64_t merge(const Lanes& lanes, const char* key, uint64_t hash) {
  for (size_t lane = 0; lane < lanes.size(); lane += 2) {
    const auto product =
        __uint128_t(lanes[lane] ^ word(key, lane)) * (lanes[lane + 1] ^ word(key, lane + 1));
    hash += uint64_t(product) ^ uint64_t(product >> 64);
  }
  hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
  return hash ^ hash >> 32;
}

}  // namespace

void Checksum::add(const char* bytes, size_t count) {
  while (count) {
    // The last block is hashed differently, so a block waits until more bytes follow it.
    if (waiting_ == kBlock) {
      take(block_.data());
      waiting_ = 0;
    }
    for (; !waiting_ && count > kBlock; bytes += kBlock, count -= kBlock) take(bytes);
    const size_t kept = std::min(count, kBlock - waiting_);
    std::memcpy(block_.data() + waiting_, bytes, kept);
    waiting_ += kept, bytes += kept, count -= kept;
  }
}

void Checksum::add_zeros(size_t count) {
  static constexpr std::array<char, kBlock> kZeros{};
  for (size_t step; (step = std::min(count, kBlock)); count -= step) add(kZeros.data(), step);
}

Digest Checksum::finish() {
  add_zeros(kBlock - waiting_);
  for (size_t at = 0; at < kStripes; ++at) {
    add_stripe(lanes_, &block_[at * kStripe], secret(at + 1 < kStripes ? at * 8 : kLastStripeAt));
  }
  const uint64_t length = (blocks_ + 1) * kBlock;
  const std::array big_endian{
      __builtin_bswap64(merge(lanes_, secret(kHighHalfAt), ~(length * kPrime2))),
      __builtin_bswap64(merge(lanes_, secret(kLowHalfAt), length * kPrime1))};
  return std::bit_cast<Digest>(big_endian);
}

void Checksum::take(const char* block) {
  add_block(lanes_, block);
  scramble(lanes_);
  ++blocks_;
}

}  // namespace pdxfer
