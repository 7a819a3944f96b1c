// Host memory, pinned in pieces because very large registrations fail.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/places.h"
#include "plan.h"

namespace pdxfer::cuda {

// Pieces end at addresses that are multiples of this, so that a copy needs no list of them.
constexpr uint64_t kPieceBytes = 1 << 30;

inline int64_t left_in_piece(uint64_t address) { return kPieceBytes - address % kPieceBytes; }

// The copy engine refuses a range that spans two registrations.
inline void copy_async(Run run, cudaStream_t stream) {
  while (run.bytes) {
    const int64_t bytes = std::min({run.bytes, left_in_piece(run.src), left_in_piece(run.dst)});
    check(cudaMemcpyAsync(reinterpret_cast<void*>(run.dst), reinterpret_cast<void*>(run.src), bytes,
                          cudaMemcpyDefault, stream),
          "start a copy");
    run = {run.src + bytes, run.dst + bytes, run.bytes - bytes};
  }
}

class Pinned {
 public:
  Pinned(int device, uint64_t address, int64_t bytes) : device_(device) {
    const DeviceScope scope(device);
    std::vector<Piece> pieces;  // a failure unpins them while the device is still current
    bool in_line = true;
    for (uint64_t at = address, end = address + bytes; at < end; at += left_in_piece(at)) {
      pieces.push_back(pin(at, std::min<int64_t>(left_in_piece(at), end - at)));
      in_line &= ask_cuda_for_place(at).alias - at == ask_cuda_for_place(address).alias - address;
    }
    // Where a GPU has addresses of its own for host memory, a kernel needs them in one range.
    if (!in_line) {
      pieces.clear();
      pieces.push_back(pin(address, bytes));
    }
    known_.emplace(device, address, bytes);
    pieces_ = std::move(pieces);
  }

  Pinned(const Pinned&) = delete;
  ~Pinned() { close(); }

  void close() {
    known_.reset();
    if (!pieces_.empty()) clean_up_on(device_, [&] { pieces_.clear(); });
  }

 private:
  using Piece = std::unique_ptr<char, Destroy<cudaHostUnregister>>;

  static Piece pin(uint64_t address, int64_t bytes) {
    char* start = reinterpret_cast<char*>(address);
    check(cudaHostRegister(start, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped),
          "pin host memory");
    return Piece(start);
  }

  const int device_;
  std::vector<Piece> pieces_;
  std::optional<KnownRange> known_;
};

}  // namespace pdxfer::cuda
