// Who has each block of a pool. A block is free when nobody has a claim on it.
#pragma once

#include <bit>
#include <cstdint>
#include <span>
#include <vector>

namespace pdxfer {

// A claim is one bit, so a block can be allocated and be written by a request at the same time.
// The bits from kReader up count those who read it, of whom there may be many.
// A call that fails changes nothing. Callers lock, and pass ids that are in range.
class BlockClaims {
 public:
  using Claim = uint64_t;
  static constexpr int64_t kOk = -1;
  static constexpr Claim kReader = Claim{1} << 36;

  explicit BlockClaims(int64_t blocks)
      : claims_(blocks), free_bits_((blocks + 63) / 64), free_(blocks) {
    for (int64_t id = 0; id < blocks; ++id) flip(id);
  }

  int64_t size() const { return claims_.size(); }
  int64_t free() const { return free_; }
  // Bit i % 64 of word i / 64 says whether block i is free.
  std::span<const uint64_t> free_bits() const { return free_bits_; }

  // Claims as many free blocks as `ids` holds, which must be at most free(). The lowest come first,
  // since neighbouring blocks move as one run.
  void take(std::span<int64_t> ids, Claim claim) {
    for (int64_t& id : ids) {
      while (!free_bits_[first_word_]) ++first_word_;
      id = first_word_ * 64 + std::countr_zero(free_bits_[first_word_]);
      toggle(id, claim);
    }
  }

  // Returns kOk, or the first block that has the claim already.
  int64_t add(std::span<const int64_t> ids, Claim claim) { return toggle_all(ids, claim, false); }

  // Returns kOk, or the first block that does not have the claim.
  int64_t remove(std::span<const int64_t> ids, Claim claim) { return toggle_all(ids, claim, true); }

  // Each call of add_reader is undone by one of remove_reader with the same ids.
  void add_reader(std::span<const int64_t> ids) {
    for (int64_t id : ids) set(id, claims_[id] + kReader);
  }

  void remove_reader(std::span<const int64_t> ids) {
    for (int64_t id : ids) set(id, claims_[id] - kReader);
  }

 private:
  int64_t toggle_all(std::span<const int64_t> ids, Claim claim, bool claimed_before) {
    for (size_t i = 0; i < ids.size(); ++i) {
      if (bool(claims_[ids[i]] & claim) != claimed_before) {
        for (int64_t id : ids.first(i)) toggle(id, claim);
        return ids[i];
      }
      toggle(ids[i], claim);
    }
    return kOk;
  }

  void toggle(int64_t id, Claim claim) { set(id, claims_[id] ^ claim); }

  void set(int64_t id, Claim claims) {
    const bool was_free = !claims_[id];
    claims_[id] = claims;
    if (was_free || !claims) {
      flip(id);
      free_ += was_free ? -1 : 1;
      first_word_ = std::min(first_word_, id / 64);
    }
  }

  void flip(int64_t id) { free_bits_[id / 64] ^= uint64_t{1} << (id % 64); }

  std::vector<Claim> claims_;
  std::vector<uint64_t> free_bits_;
  int64_t free_;
  int64_t first_word_ = 0;  // no free block comes before it
};

}  // namespace pdxfer
