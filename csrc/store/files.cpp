#include "store/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <memory>
#include <system_error>
#include <utility>

namespace pdxfer {
namespace {

constexpr int kMostRaces = 8;

bool make_folder(const std::string& folder) {
  return with_folders(folder, [&] {
    if (mkdir(folder.c_str(), 0777)) return errno == EEXIST;
    sync_folder(folder_of(folder));
    return true;
  });
}

}  // namespace

void fail(const std::string& path) {
  throw std::system_error(errno, std::generic_category(), path);
}

bool is_absent() { return errno == ENOENT || errno == ENOTDIR || errno == ESTALE; }

// Without O_NONBLOCK, opening a pipe would wait for ever.
File::File(const std::string& path, int flags)
    : path_(path),
      fd_(TEMP_FAILURE_RETRY(open(path.c_str(), flags | O_NONBLOCK | O_CLOEXEC, 0666))) {}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)), fd_(std::exchange(other.fd_, -1)) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(fd_, other.fd_);
  return *this;
}

File::~File() {
  if (fd_ >= 0) close(fd_);
}

struct stat File::status() const {
  struct stat status;
  if (fd_ < 0 || fstat(fd_, &status)) fail(path_);
  return status;
}

std::string File::read_start(size_t most) const {
  std::string bytes(most, '\0');
  const ssize_t count = fd_ < 0 ? -1 : TEMP_FAILURE_RETRY(pread(fd_, bytes.data(), most, 0));
  if (count < 0) fail(path_);
  bytes.resize(count);
  return bytes;
}

void File::write_start(std::string_view bytes) const {
  if (fd_ < 0) fail(path_);
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = TEMP_FAILURE_RETRY(pwrite(fd_, &bytes[done], bytes.size() - done, done));
    if (count <= 0) fail(path_);
    done += count;
  }
}

void File::sync() const {
  if (fd_ < 0 || TEMP_FAILURE_RETRY(fsync(fd_))) fail(path_);
}

std::optional<struct stat> status_of(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status)) return std::nullopt;
  return status;
}

uint64_t modified_at(const struct stat& status) {
  return std::max<int64_t>(status.st_mtim.tv_sec, 0) * kSecond + status.st_mtim.tv_nsec;
}

void set_modified_at(const std::string& path, uint64_t nanoseconds) {
  const timespec time{time_t(nanoseconds / kSecond), long(nanoseconds % kSecond)};
  const timespec times[] = {time, time};
  if (utimensat(AT_FDCWD, path.c_str(), times, 0) && errno == EPERM) {
    utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  }
}

uint64_t wall_clock() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::vector<std::string> list_folder(const std::string& folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  if (!listing && !is_absent()) fail(folder);
  std::vector<std::string> names;
  while (const dirent* entry = listing ? readdir(listing.get()) : nullptr) {
    if (entry->d_name[0] != '.') names.emplace_back(entry->d_name);
  }
  std::sort(names.begin(), names.end());
  return names;
}

std::string folder_of(const std::string& path) {
  return path.substr(0, std::max<size_t>(path.rfind('/'), 1));
}

void sync_folder(const std::string& folder) {
  // Not every file system can, so a failure is no error.
  if (const File file(folder, O_RDONLY | O_DIRECTORY); file) fsync(file.fd());
}

bool with_folders(const std::string& path, const std::function<bool()>& step) {
  for (int race = 0; !step(); ++race) {
    if (errno != ENOENT || race == kMostRaces || !make_folder(folder_of(path))) return false;
  }
  return true;
}

File create_file(const std::string& path, int flags) {
  std::optional<File> file;
  if (!with_folders(path, [&] { return bool(file.emplace(path, flags | O_CREAT)); })) fail(path);
  return std::move(*file);
}

bool move_file(const std::string& from, const std::string& to) {
  bool moved = false;
  const auto move = [&] {
    moved = !rename(from.c_str(), to.c_str());
    return moved || (is_absent() && !status_of(from) && is_absent());
  };
  // A network file system may go on showing a file that another host has moved.
  if (!with_folders(to, move) && errno != ENOENT) fail(from);
  return moved;
}

bool remove_file(const std::string& path) {
  if (!std::remove(path.c_str())) return true;
  if (!is_absent()) fail(path);
  return false;
}

std::string hex(std::string_view bytes) {
  std::string digits;
  digits.reserve(2 * bytes.size());
  for (const unsigned char byte : bytes) {
    digits += "0123456789abcdef"[byte >> 4];
    digits += "0123456789abcdef"[byte & 15];
  }
  return digits;
}

std::string hex(uint64_t number) {
  number = __builtin_bswap64(number);
  return hex({reinterpret_cast<const char*>(&number), sizeof number});
}

uint64_t random_number() {
  uint64_t number;
  if (getentropy(&number, sizeof number)) fail("getentropy");
  return number;
}

}  // namespace pdxfer
