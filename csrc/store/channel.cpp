#include "store/channel.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>

#include "store/table.h"

namespace pdxfer {
namespace {

class SystemChannel : public Channel {
 public:
  char* buffer() override {
    if (!buffer_) buffer_ = std::make_unique_for_overwrite<Buffer>();
    return buffer_->bytes;
  }

  bool reaches(const char* address, size_t) const override {
    return reinterpret_cast<uintptr_t>(address) % kDiskBlock == 0;
  }

  void move(const File& file, std::span<iovec> spans, uint64_t offset, bool write) override {
    while (!spans.empty()) {
      const auto call = write ? pwritev : preadv;
      ssize_t moved = TEMP_FAILURE_RETRY(call(file.fd(), spans.data(), spans.size(), offset));
      if (moved < 0) fail(file.path());
      // Only the end of a file, or of the disk, stops a call between two blocks.
      if (!moved || moved % kDiskBlock) {
        if (!write) throw Damaged("it is truncated");
        errno = ENOSPC;
        fail(file.path());
      }
      offset += moved;
      for (; !spans.empty() && size_t(moved) >= spans[0].iov_len; spans = spans.subspan(1)) {
        moved -= spans[0].iov_len;
      }
      if (moved)
        spans[0] = {static_cast<char*>(spans[0].iov_base) + moved, spans[0].iov_len - moved};
    }
  }

 private:
  struct alignas(kDiskBlock) Buffer {
    char bytes[kBufferBytes];
  };
  std::unique_ptr<Buffer> buffer_;
};

}  // namespace

std::unique_ptr<Channel> system_channel() { return std::make_unique<SystemChannel>(); }

void Transfer::add(char* address, size_t bytes) {
  while (bytes) {
    // Spans in place are whole blocks, so the buffer tells where in a block the file is.
    const bool at_block = buffered_ % kDiskBlock == 0;
    if (at_block && (buffered_ == Channel::kBufferBytes || spans_.size() == Channel::kMostSpans)) {
      flush();
    }
    size_t step = bytes - bytes % kDiskBlock;
    if (at_block && step && channel_.reaches(address, step)) {
      add_span(address, step);
    } else {
      char* place = channel_.buffer() + buffered_;
      step = std::min(bytes, Channel::kBufferBytes - buffered_);
      if (write_) {
        std::memcpy(place, address, step);
      } else {
        copies_after_read_.push_back({address, place, step});
      }
      add_span(place, step);
      buffered_ += step;
    }
    address += step, bytes -= step;
  }
}

void Transfer::pad() {
  if (const size_t bytes = whole_blocks(buffered_) - buffered_) {
    std::memset(channel_.buffer() + buffered_, 0, bytes);
    spans_.back().iov_len += bytes;
    buffered_ += bytes;
  }
}

void Transfer::add_span(char* address, size_t bytes) {
  iovec* last = spans_.empty() ? nullptr : &spans_.back();
  if (last && static_cast<char*>(last->iov_base) + last->iov_len == address &&
      channel_.reaches(static_cast<char*>(last->iov_base), last->iov_len + bytes)) {
    last->iov_len += bytes;
  } else {
    spans_.push_back({address, bytes});
  }
}

void Transfer::flush() {
  uint64_t bytes = 0;
  for (const iovec& span : spans_) bytes += span.iov_len;
  channel_.move(file_, spans_, offset_, write_);
  for (const Copy& copy : copies_after_read_) std::memcpy(copy.to, copy.from, copy.bytes);
  offset_ += bytes;
  spans_.clear();
  copies_after_read_.clear();
  buffered_ = 0;
}

void Channels::add(std::unique_ptr<Channel> channel) {
  idle_.push_back(channel.get());
  all_.push_back(std::move(channel));
}

void Channels::run(size_t count, const std::function<void(size_t, Channel&)>& job) {
  std::atomic<size_t> next = 0;
  std::exception_ptr failure;
  const auto work = [&] {
    for (size_t at; (at = next++) < count;) {
      std::unique_lock lock(mutex_);
      const uint64_t ticket = next_ticket_++;
      returned_.wait(lock, [&] {
        return ticket == now_served_ && (!idle_.empty() || stalled_.size() == all_.size());
      });
      ++now_served_;
      returned_.notify_all();
      if (idle_.empty()) {
        const std::runtime_error error("earlier I/O has still not ended");
        if (!failure) failure = std::make_exception_ptr(error);
        return;
      }
      Channel* channel = idle_.back();
      idle_.pop_back();
      lock.unlock();
      try {
        job(at, *channel);
        lock.lock();
        idle_.push_back(channel);
      } catch (const Stalled&) {
        lock.lock();
        stalled_.push_back(channel);
        failure = std::current_exception();
        next = count;
      } catch (...) {
        lock.lock();
        idle_.push_back(channel);
        if (!failure) failure = std::current_exception();
      }
      returned_.notify_all();
    }
  };
  {
    // Starting a thread costs little beside a job's megabytes, and leaves none behind at a fork.
    std::vector<std::jthread> helpers;
    try {
      while (helpers.size() + 1 < std::min(count, all_.size())) helpers.emplace_back(work);
    } catch (const std::system_error&) {
      // At the limit on threads, those that there are do all the jobs.
    }
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

bool Channels::settle() {
  const std::lock_guard lock(mutex_);
  std::erase_if(stalled_, [&](Channel* channel) {
    if (!channel->settle()) return false;
    idle_.push_back(channel);
    return true;
  });
  returned_.notify_all();
  return stalled_.empty();
}

}  // namespace pdxfer
