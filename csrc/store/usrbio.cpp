#include "store/usrbio.h"

#include <dlfcn.h>

#include "store/table.h"

namespace pdxfer {
namespace {

template <class Function>
void find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (!function) throw std::runtime_error(std::string("3FS's library has no ") + name);
}

}  // namespace

class Usrbio::Ring : public Channel {
 public:
  Ring(const Usrbio* api, const void* ring, int entries, char* buffer)
      : api_(api), ring_(ring), results_(entries), buffer_(buffer) {}

  char* buffer() override { return buffer_; }

  bool reaches(const char* address, size_t bytes) const override {
    return api_->iov_of(address, bytes);
  }

  void move(const File& file, std::span<iovec> spans, uint64_t offset, bool write) override {
    if ((errno = api_->reg_fd_(file.fd(), 0)) > 0) fail(file.path());
    const auto deregister = [&](const File* open) { api_->dereg_fd_(open->fd()); };
    const std::unique_ptr<const File, decltype(deregister)> registered(&file, deregister);
    error_ = 0, was_short_ = false;
    while (!spans.empty() && !error_ && !was_short_) {
      for (; !spans.empty() && in_flight_ < results_.size(); spans = spans.subspan(1)) {
        const auto [address, bytes] = spans[0];
        const void* iov = api_->iov_of(static_cast<char*>(address), bytes);
        const int code =
            api_->prep_io_(ring_, iov, !write, address, file.fd(), offset, bytes, bytes);
        if (code < 0) {
          error_ = -code;
          break;
        }
        ++in_flight_, offset += bytes;
      }
      api_->submit_ios_(ring_);
      // The library never notices that the 3FS client process has died.
      if (!wait_until(wall_clock() + api_->timeout_)) throw Stalled("3FS does not answer");
    }
    if (error_) throw std::runtime_error("3FS gave error " + std::to_string(error_));
    if (was_short_ && write) throw std::runtime_error("3FS wrote only a part of the pages");
    if (was_short_) throw Damaged("it is truncated");
  }

  bool settle() override { return wait_until(wall_clock() + kSecond / 1000); }

 private:
  // Says whether every I/O has ended.
  bool wait_until(uint64_t deadline) {
    const timespec time{time_t(deadline / kSecond), long(deadline % kSecond)};
    while (in_flight_) {
      const int ended = api_->wait_for_ios_(ring_, results_.data(), in_flight_, in_flight_, &time);
      if (ended < 0 || (!ended && wall_clock() >= deadline)) return false;
      for (const Completion& io : std::span(results_).first(ended)) {
        if (io.result < 0) error_ = -io.result;
        was_short_ |= uint64_t(io.result) != io.userdata;
      }
      in_flight_ -= ended;
    }
    return true;
  }

  const Usrbio* const api_;
  const void* const ring_;
  std::vector<Completion> results_;
  char* const buffer_;
  size_t in_flight_ = 0;
  int error_ = 0;
  bool was_short_ = false;
};

Usrbio::Usrbio(void* library, double timeout) : timeout_(timeout * kSecond) {
  find(library, "hf3fs_reg_fd", reg_fd_);
  find(library, "hf3fs_dereg_fd", dereg_fd_);
  find(library, "hf3fs_prep_io", prep_io_);
  find(library, "hf3fs_submit_ios", submit_ios_);
  find(library, "hf3fs_wait_for_ios", wait_for_ios_);
}

void Usrbio::add_iov(const void* iov, const char* base, size_t bytes) {
  const std::unique_lock lock(mutex_);
  iovs_.push_back({iov, base, bytes});
}

std::unique_ptr<Channel> Usrbio::channel(const void* ring, int entries, char* buffer) {
  return std::make_unique<Ring>(this, ring, entries, buffer);
}

const void* Usrbio::iov_of(const char* address, size_t bytes) const {
  const std::shared_lock lock(mutex_);
  for (const Iov& one : iovs_) {
    if (one.base <= address && address + bytes <= one.base + one.bytes) return one.iov;
  }
  return nullptr;
}

}  // namespace pdxfer
