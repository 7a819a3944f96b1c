// Moves bytes between scattered memory and one range of a file.
#pragma once

#include <sys/uio.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <stdexcept>
#include <vector>

#include "store/files.h"

namespace pdxfer {

// I/O was given up on, and may still touch its memory.
struct Stalled : std::runtime_error {
  using runtime_error::runtime_error;
};

// A way to do one I/O at a time. It has a buffer for bytes that the I/O cannot reach in place.
class Channel {
 public:
  static constexpr size_t kBufferBytes = 2 << 20;
  static constexpr size_t kMostSpans = 1024;  // IOV_MAX

  virtual ~Channel() = default;
  virtual char* buffer() = 0;
  virtual bool reaches(const char* address, size_t bytes) const = 0;
  // Throws Damaged if a read meets the end of the file.
  virtual void move(const File& file, std::span<iovec> spans, uint64_t offset, bool write) = 0;
  // Whether all I/O that was given up on has ended since.
  virtual bool settle() { return true; }
};

// With preadv and pwritev.
std::unique_ptr<Channel> system_channel();

// Collects pieces of memory for consecutive bytes of a file, and moves them in few calls.
class Transfer {
 public:
  Transfer(Channel& channel, const File& file, uint64_t offset, bool write)
      : channel_(channel), file_(file), offset_(offset), write_(write) {}

  void add(char* address, size_t bytes);
  // Writes zeros, or skips, up to the next whole block.
  void pad();
  // Moves all that has been added, which must end at a whole block.
  void flush();

 private:
  struct Copy {
    char *to, *from;
    size_t bytes;
  };

  void add_span(char* address, size_t bytes);

  Channel& channel_;
  const File& file_;
  uint64_t offset_;
  const bool write_;
  std::vector<iovec> spans_;
  std::vector<Copy> copies_after_read_;
  size_t buffered_ = 0;
};

// The channels of one direction. Their number bounds the I/O in flight, over all callers.
class Channels {
 public:
  void add(std::unique_ptr<Channel> channel);
  size_t size() const { return all_.size(); }
  // Runs the jobs 0 to count - 1, each with a channel. Once all have ended, it throws what one
  // of them threw, and Stalled before all else.
  void run(size_t count, const std::function<void(size_t, Channel&)>& job);
  bool settle();

 private:
  std::vector<std::unique_ptr<Channel>> all_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<Channel*> idle_, stalled_;
  // Jobs get their channels in the order in which they asked.
  uint64_t next_ticket_ = 0, now_served_ = 0;
};

}  // namespace pdxfer
