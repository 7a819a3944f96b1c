// A channel over UCX. Prefill writes decode's memory by itself, and tells decode afterwards.
#pragma once

#include <utility>

#include "transfer/channel.h"
#include "ucx/connection.h"

namespace pdxfer {

class UcxChannel final : public Channel {
 public:
  // Decode's end needs only the connection. For prefill's, the last of `locals` is its staging
  // memory and the last of `remote_keys` is for decode's ring. `ring_address` is where decode has
  // that ring, or empty if prefill has mapped it and so gathers its frames in place.
  UcxChannel(std::shared_ptr<Connection> connection,
             std::vector<std::shared_ptr<Registration>> locals,
             const std::vector<std::string>& remote_keys, std::optional<uint64_t> ring_address,
             int64_t slot_bytes)
      : connection_(std::move(connection)),
        locals_(std::move(locals)),
        ring_address_(ring_address),
        slot_bytes_(slot_bytes) {
    for (const std::string& key : remote_keys) ring_region_ = connection_->add_remote(key);
  }

  bool progress() override { return connection_->progress(); }
  bool arm() override { return connection_->arm(); }
  int fd() const override { return connection_->fd(); }
  void close() override {
    connection_->close();
    locals_.clear();
  }

  void send(std::string message) override { connection_->send(std::move(message)); }
  std::deque<std::string>& inbox() override { return connection_->inbox(); }

  void put(const Run& run, size_t src_region, size_t dst_region) override {
    connection_->put(run, *locals_[src_region], dst_region);
    needs_flush_ = true;
  }

  Ticket dispatch(std::string notice, Frame frame) override {
    if (frame.bytes() && ring_address_) {
      const uint64_t slot = *ring_address_ + frame.slot() * slot_bytes_;
      put({frame.address(), slot, frame.bytes()}, locals_.size() - 1, ring_region_);
    }
    const uint64_t flush = std::exchange(needs_flush_, false) ? connection_->flush() : 0;
    waiting_.push_back({std::move(notice), flush});
    return moved_ + waiting_.size();
  }

  // The frame was in its slot before its notice left.
  Ticket expect(Frame) override { return ++moved_; }
  void revoke(Ticket) override {}

  bool move_frames() override {
    const Ticket before = moved_;
    for (; !waiting_.empty() && connection_->is_flushed(waiting_.front().flush); ++moved_) {
      send(std::move(waiting_.front().notice));
      waiting_.pop_front();
    }
    return moved_ > before;
  }

  Ticket moved() const override { return moved_; }

 private:
  // A notice that may leave once the puts before it are in decode's memory.
  struct Waiting {
    std::string notice;
    uint64_t flush;
  };

  const std::shared_ptr<Connection> connection_;
  std::vector<std::shared_ptr<Registration>> locals_;
  const std::optional<uint64_t> ring_address_;
  const int64_t slot_bytes_;
  size_t ring_region_ = 0;
  // The first flush has UCX connect all its ways to the peer, before decode grants anything.
  bool needs_flush_ = true;
  std::deque<Waiting> waiting_;
  Ticket moved_ = 0;
};

}  // namespace pdxfer
