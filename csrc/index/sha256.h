// SHA-256 (FIPS 180-4). A page's key takes two or three blocks, and a call to hashlib costs several
// times as much as hashing them.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <vector>

namespace pdxfer {
namespace detail {

inline void sha256_block(std::array<uint32_t, 8>& state, const uint8_t* block) {
  static constexpr uint32_t kRound[64] = {
      0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4,
      0xab1c5ed5, 0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe,
      0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f,
      0x4a7484aa, 0x5cb0a9dc, 0x76f988da, 0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7,
      0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc,
      0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b,
      0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070, 0x19a4c116,
      0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
      0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7,
      0xc67178f2};
  using std::rotr;
  uint32_t words[64];
  for (int i = 0; i < 16; ++i, block += 4) {
    words[i] = uint32_t(block[0]) << 24 | block[1] << 16 | block[2] << 8 | block[3];
  }
  auto [a, b, c, d, e, f, g, h] = state;
#pragma GCC unroll 64
  for (int i = 0; i < 64; ++i) {
    if (i >= 16) {
      const uint32_t x = words[i - 15], y = words[i - 2];
      words[i] = words[i - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3) + words[i - 7] +
                 (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10);
    }
    const uint32_t first =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRound[i] + words[i];
    const uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
  }
  const uint32_t mixed[] = {a, b, c, d, e, f, g, h};
  for (int i = 0; i < 8; ++i) state[i] += mixed[i];
}

}  // namespace detail

// Pads the message where it is.
inline std::array<uint8_t, 32> sha256(std::vector<uint8_t>& message) {
  const uint64_t bits = message.size() * 8;
  message.push_back(0x80);
  message.resize((message.size() + 8 + 63) / 64 * 64);
  for (int i = 0; i < 8; ++i) message[message.size() - 1 - i] = uint8_t(bits >> 8 * i);
  std::array<uint32_t, 8> state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                   0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  for (size_t at = 0; at < message.size(); at += 64) detail::sha256_block(state, &message[at]);
  std::array<uint8_t, 32> digest;
  for (int i = 0; i < 32; ++i) digest[i] = uint8_t(state[i / 4] >> (24 - i % 4 * 8));
  return digest;
}

}  // namespace pdxfer
