// Where the bytes of a notice's packed entries lie at one end of a link.
#pragma once

#include <sys/uio.h>

#include <optional>

#include "transfer/route.h"

namespace pdxfer {

// The bytes always travel in the order that they have in a slot. But an entry whose runs are long
// may be read from the pool, or written to it, without passing through the slot. Each end decides
// that for itself, and the other cannot tell.
class Frame {
 public:
  Frame() = default;
  // `address` is that of the slot. Entries whose runs average `direct_from` bytes bypass it.
  Frame(uint64_t slot, uint64_t address, std::optional<int64_t> direct_from)
      : slot_(slot), address_(address), direct_from_(direct_from) {}

  // Appends rows [start, end) of `pool`, which is one side of `copy`. If they must pass through the
  // slot, this returns their place in it, and the caller makes that copy.
  std::optional<Dense> add(const TensorCopy& copy, const View& pool, const BlockTable& blocks,
                           int64_t start, int64_t end) {
    const uint64_t place = address_ + bytes_;
    const int64_t size = Dense::slot_bytes(copy, end - start);
    const bool is_direct = direct_from_ && add_runs(copy, pool, blocks, start, end);
    const int64_t direct_bytes = is_direct ? (end - start) * copy.token_bytes() : 0;
    append(parts_, place + direct_bytes, size - direct_bytes);
    bytes_ += size;
    if (is_direct) return std::nullopt;
    return Dense::in_slot(copy, start, end, place);
  }

  // Has all of `bytes` lie in the slot, where a frame that nobody wants does no harm.
  void keep_in_slot(int64_t bytes) {
    parts_.clear();
    append(parts_, address_, bytes_ = bytes);
  }

  uint64_t slot() const { return slot_; }
  uint64_t address() const { return address_; }
  int64_t bytes() const { return bytes_; }
  bool is_all_in_slot() const {
    return parts_.size() == 1 && uint64_t(parts_[0].iov_base) == address_;
  }
  // The memory that its bytes come from or go to, in their order.
  std::span<const iovec> parts() const { return parts_; }

 private:
  static void append(std::vector<iovec>& parts, uint64_t address, int64_t bytes) {
    if (!parts.empty() && uint64_t(parts.back().iov_base) + parts.back().iov_len == address) {
      parts.back().iov_len += bytes;
    } else if (bytes) {
      parts.push_back({reinterpret_cast<void*>(address), size_t(bytes)});
    }
  }

  // Appends the runs in the slot's order, or returns false as soon as they prove too short.
  bool add_runs(const TensorCopy& copy, const View& pool, const BlockTable& blocks, int64_t start,
                int64_t end) {
    const size_t most = (end - start) * copy.token_bytes() / *direct_from_;
    // The slot has either all the rows of one head before the next head, or the reverse.
    const int64_t outer_heads = copy.dst.is_head_major() ? copy.heads : 1;
    const int64_t width = copy.token_bytes() / outer_heads;
    if (width > copy.row_bytes && pool.head_stride != copy.row_bytes) return false;
    std::vector<iovec> runs;
    for (int64_t head = 0; head < outer_heads; ++head) {
      detail::Cursor cursor(blocks, start);
      for (int64_t left = end - start; left > 0;) {
        const bool rows_adjoin = pool.token_stride == width;
        const int64_t rows = rows_adjoin ? std::min(left, cursor.left_in_block()) : 1;
        append(runs, cursor.address(pool) + head * pool.head_stride, rows * width);
        if (runs.size() > most) return false;
        cursor.advance(rows);
        left -= rows;
      }
    }
    parts_.insert(parts_.end(), runs.begin(), runs.end());
    return true;
  }

  uint64_t slot_ = 0, address_ = 0;
  std::optional<int64_t> direct_from_;
  int64_t bytes_ = 0;
  std::vector<iovec> parts_;
};

}  // namespace pdxfer
