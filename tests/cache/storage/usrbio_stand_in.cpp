// A STAND-IN for 3FS's libhf3fs_api_shared.so, not the real thing: it has the C interface of
// hf3fs_usrbio.h and the refusals of UsrbIo.cc, and does the I/O with pread and pwrite. It ends
// I/Os one at a time and last first, which the real one may. $STAND_IN_MOUNT is the "mount".
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <string_view>
#include <vector>

struct hf3fs_iov {
  uint8_t* base;
  void* iovh;
  char id[16];
  char mount_point[256];
  size_t size, block_size;
  int numa;
};

struct hf3fs_ior {
  hf3fs_iov iov;
  void* iorh;
  char mount_point[256];
  bool for_read;
  int io_depth, priority, timeout;
  uint64_t flags;
};

struct hf3fs_cqe {
  int32_t index, reserved;
  int64_t result;
  const void* userdata;
};

namespace {

struct Io {
  void* address;
  int fd;
  size_t offset, bytes;
  const void* userdata;
};

struct Ring {
  size_t entries;
  bool submitted = false;
  std::vector<Io> ios = {};
};

std::atomic<bool> registered[1 << 16];

Ring& ring_of(const hf3fs_ior* ior) { return *static_cast<Ring*>(ior->iorh); }

// When a process dies, the real one frees only what its first thread to create anything created.
void expect_first_creator() {
  static const pid_t first = gettid();
  if (gettid() != first) std::abort();
}

}  // namespace

extern "C" {

// For the tests: what is still open, the bytes moved through each size of Iov, and a planted error.
std::atomic<int64_t> stand_in_open, stand_in_largest_iov, stand_in_bytes_in_largest, stand_in_error;
// Reads come back short, or no I/O ends, as when the 3FS client process has died.
std::atomic<int64_t> stand_in_short, stand_in_silent;

int hf3fs_extract_mount_point(char* mount_point, int, const char* path) {
  if (access(path, F_OK)) std::abort();  // the real one throws
  const char* mount = std::getenv("STAND_IN_MOUNT");
  if (!std::string_view(path).starts_with(mount)) return -1;
  return std::strlen(std::strcpy(mount_point, mount)) + 1;
}

int hf3fs_iovcreate(hf3fs_iov* iov, const char* mount, size_t size, size_t block_size, int numa) {
  expect_first_creator();
  void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  *iov = {static_cast<uint8_t*>(base), base, {}, {}, size, block_size, numa};
  std::strcpy(iov->mount_point, mount);
  if (int64_t(size) > stand_in_largest_iov) stand_in_largest_iov = size;
  ++stand_in_open;
  return 0;
}

void hf3fs_iovunlink(hf3fs_iov*) {}

void hf3fs_iovdestroy(hf3fs_iov* iov) {
  munmap(iov->base, iov->size);
  --stand_in_open;
}

int hf3fs_iorcreate4(hf3fs_ior* ior, const char* mount, int entries, bool for_read, int io_depth,
                     int timeout, int, uint64_t flags) {
  expect_first_creator();
  if (flags) std::abort();  // the real one never frees such a ring
  // With a positive depth the real one waits for a full batch.
  if (!*mount || timeout < 0 || io_depth > 0) return -EINVAL;
  *ior = {{}, new Ring{size_t(entries)}, {}, for_read, io_depth, 0, timeout, flags};
  ++stand_in_open;
  return 0;
}

void hf3fs_iordestroy(hf3fs_ior* ior) {
  delete &ring_of(ior);
  --stand_in_open;
}

int hf3fs_reg_fd(int fd, uint64_t) {
  if (registered[fd].exchange(true)) return EINVAL;
  ++stand_in_open;
  return -fd;
}

void hf3fs_dereg_fd(int fd) {
  if (fcntl(fd, F_GETFD) >= 0 && registered[fd].exchange(false)) --stand_in_open;
}

int hf3fs_prep_io(const hf3fs_ior* ior, const hf3fs_iov* iov, bool read, void* address, int fd,
                  size_t offset, uint64_t bytes, const void* userdata) {
  Ring& ring = ring_of(ior);
  const auto* at = static_cast<uint8_t*>(address);
  if (read != ior->for_read || !iov || !bytes || at < iov->base ||
      at + bytes > iov->base + iov->size) {
    return -EINVAL;
  }
  if (!registered[std::abs(fd)]) return -EBADF;
  if (ring.ios.size() == ring.entries) return -EAGAIN;
  if (int64_t(iov->size) == stand_in_largest_iov) stand_in_bytes_in_largest += bytes;
  ring.ios.push_back({address, dup(std::abs(fd)), offset, bytes, userdata});
  ring.submitted = false;
  return ring.ios.size() - 1;
}

int hf3fs_submit_ios(const hf3fs_ior* ior) {
  ring_of(ior).submitted = true;
  return 0;
}

int hf3fs_wait_for_ios(const hf3fs_ior* ior, hf3fs_cqe* cqes, int room, int,
                       const timespec* deadline) {
  Ring& ring = ring_of(ior);
  if (room <= 0) return -EINVAL;
  if (ring.ios.empty() || !ring.submitted) std::abort();  // the real one would wait for ever
  if (stand_in_silent) {
    clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, deadline, nullptr);
    return 0;
  }
  const Io io = ring.ios.back();
  ring.ios.pop_back();
  const int64_t result = stand_in_error ? -stand_in_error
                         : ior->for_read
                             ? pread(io.fd, io.address, io.bytes - stand_in_short, io.offset)
                             : pwrite(io.fd, io.address, io.bytes, io.offset);
  close(io.fd);
  *cqes = {int32_t(ring.ios.size()), 0, result, io.userdata};
  return 1;
}
}
