// The checksum of some rows of a tensor, as docs/protocol.md defines it.
//
// The rows are cut into chunks, so that several threads can hash them. Both sides hash a chunk in
// the order of decode's pool, which gives long runs wherever the copy itself has them.
#pragma once

#include "plan.h"
#include "xxh3.h"

namespace pdxfer {

inline int64_t rows_in_chunk(const TensorCopy& tensor) {
  constexpr int64_t kChunkBytes = 256 << 10;  // part of the protocol
  return std::max<int64_t>(kChunkBytes / tensor.token_bytes(), 1);
}

// Calls visit(Run) for the rows of a plan of one tensor, in the order that its sum asks for.
template <class Visit>
void for_each_summed_run(const CopyPlan& plan, Visit&& visit) {
  const TensorCopy& tensor = plan.tensors.front();
  if (!plan.sum.head_major || tensor.heads == 1) return detail::walk(plan, tensor, false, visit);
  const int64_t block = plan.sum.block_rows;
  for (int64_t from = plan.start, to; from < plan.end; from = to) {
    to = std::min(from - from % block + block, plan.end);
    const CopyPlan rows = plan.part(0, from, to);
    if (std::min(detail::Cursor(plan.src, from).left_in_block(),
                 detail::Cursor(plan.dst, from).left_in_block()) >= to - from) {
      detail::walk(rows, tensor, true, visit);
      continue;
    }
    // The rows lie in several smaller blocks, which each head has to go through in turn.
    TensorCopy head{tensor.src, tensor.dst, 1, tensor.row_bytes};
    for (int64_t left = tensor.heads; left > 0; --left) {
      detail::walk(rows, head, true, visit);
      head.src.address += head.src.head_stride;
      head.dst.address += head.dst.head_stride;
    }
  }
}

// The low 64 bits of the checksum of the chunks' digests.
inline uint64_t sum_of_chunks(std::span<const Digest> digests) {
  Checksum checksum;
  checksum.add(reinterpret_cast<const char*>(digests.data()), digests.size_bytes());
  return __builtin_bswap64(xxh3::word(checksum.finish().data(), 1));
}

}  // namespace pdxfer
