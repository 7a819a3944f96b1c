// Preloaded into a test's process, this kills it before a chosen change to the file system, or
// makes a local file system lack what some network file systems lack. All else passes through.
#include <dlfcn.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>

#define REAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

extern "C" {

std::atomic<int> changes_until_kill, no_locks, no_hard_links, whole_seconds;

static void change() {
  if (changes_until_kill > 0 && --changes_until_kill == 0) kill(getpid(), SIGKILL);
}

int link(const char* from, const char* to) {
  change();
  if (no_hard_links) return errno = EPERM, -1;
  return REAL(link)(from, to);
}

int rename(const char* from, const char* to) { return change(), REAL(rename)(from, to); }
int unlink(const char* path) { return change(), REAL(unlink)(path); }
int remove(const char* path) { return change(), REAL(remove)(path); }
int mkdir(const char* path, mode_t mode) { return change(), REAL(mkdir)(path, mode); }

ssize_t pwrite(int fd, const void* bytes, size_t count, off_t offset) {
  return change(), REAL(pwrite)(fd, bytes, count, offset);
}

// One span at a time, so that a kill can come in the middle of a page.
ssize_t pwritev(int fd, const iovec* spans, int, off_t offset) {
  return change(), REAL(pwritev)(fd, spans, 1, offset);
}

// As between hosts on 3FS, where every process gets the lock.
int flock(int fd, int operation) { return no_locks ? 0 : REAL(flock)(fd, operation); }

int utimensat(int folder, const char* path, const timespec times[2], int flags) {
  if (!whole_seconds) return REAL(utimensat)(folder, path, times, flags);
  const timespec rounded[] = {{times[0].tv_sec, 0}, {times[1].tv_sec, 0}};
  return REAL(utimensat)(folder, path, rounded, flags);
}
}
