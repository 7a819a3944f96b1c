// How a link's notices, credits and frames travel: over UCX, or over sockets.
#pragma once

#include <deque>
#include <string>

#include "transfer/frame.h"

namespace pdxfer {

// One thread at a time uses it. No call waits, and a failure is thrown by the call that meets it.
class Channel {
 public:
  // Frames are numbered from 1, as they are dispatched or expected.
  using Ticket = uint64_t;

  virtual ~Channel() = default;

  // Fills the inbox, and returns whether anything happened.
  virtual bool progress() = 0;
  // True if `fd()` will become readable at the next event, and false if one is here already.
  virtual bool arm() = 0;
  virtual int fd() const = 0;
  // Cancels whatever is in flight. Afterwards no network peer can write through this channel.
  virtual void close() = 0;

  // Messages arrive whole, but not always in order.
  virtual void send(std::string message) = 0;
  virtual std::deque<std::string>& inbox() = 0;

  // The mean run length from which it takes a frame's entries from the pool, or puts them there.
  virtual std::optional<int64_t> direct_from() const { return std::nullopt; }
  // Whether this processor reads a frame again after prefill has gathered it.
  virtual Reuse slot_reuse() const { return Reuse::soon; }
  // How many frames it can move at the same time.
  virtual int64_t width() const { return 1; }

  // For prefill: writes a run into one of decode's regions, ahead of the next notice.
  virtual void put(const Run& run, size_t src_region, size_t dst_region) = 0;
  // For prefill: sends a notice with its frame, which is complete and may be empty.
  virtual Ticket dispatch(std::string notice, Frame frame) = 0;
  // For decode: says where the frame of the next notice may be written.
  virtual Ticket expect(Frame frame) = 0;
  // For decode: has whatever is still to come of a frame go to its slot, and not to the pool.
  virtual void revoke(Ticket ticket) = 0;

  // Moves frames on, and returns whether any did. The channel touches the pool in no other call,
  // except through puts. It may read a slot until decode's credit for its frame has come.
  virtual bool move_frames() = 0;
  // The newest ticket up to which every frame and put has left prefill, or has reached decode.
  virtual Ticket moved() const = 0;
};

}  // namespace pdxfer
