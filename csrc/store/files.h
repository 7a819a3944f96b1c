// The few things that the store asks of a file system.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace pdxfer {

// O_DIRECT wants addresses, offsets and lengths in multiples of this.
constexpr uint64_t kDiskBlock = 4096;
constexpr uint64_t kSecond = 1'000'000'000;

constexpr uint64_t whole_blocks(uint64_t bytes) {
  return (bytes + kDiskBlock - 1) / kDiskBlock * kDiskBlock;
}

// Throws std::system_error for errno.
[[noreturn]] void fail(const std::string& path);

// Whether errno says that a path does not exist, perhaps because another host has just removed it.
bool is_absent();

// An open file. If it is false, errno says why.
class File {
 public:
  File(const std::string& path, int flags);
  File(File&& other) noexcept;
  File& operator=(File&& other) noexcept;
  ~File();

  explicit operator bool() const { return fd_ >= 0; }
  int fd() const { return fd_; }
  const std::string& path() const { return path_; }

  // These throw, also if the file did not open.
  struct stat status() const;
  std::string read_start(size_t most) const;
  void write_start(std::string_view bytes) const;
  void sync() const;

 private:
  std::string path_;
  int fd_;
};

std::optional<struct stat> status_of(const std::string& path);
uint64_t modified_at(const struct stat& status);
// Does what it may: another user's file can only be given the present time.
void set_modified_at(const std::string& path, uint64_t nanoseconds);
uint64_t wall_clock();

// Sorted, and empty if there is no such folder.
std::vector<std::string> list_folder(const std::string& folder);
std::string folder_of(const std::string& path);
void sync_folder(const std::string& folder);

// Runs a step that gives `path` to a file, and makes the folders that it lacks. Any process may
// remove an empty folder at any time. If the result is false, errno says why.
bool with_folders(const std::string& path, const std::function<bool()>& step);
File create_file(const std::string& path, int flags);
// Says whether `from` was still there. Of several processes that try, only one succeeds.
bool move_file(const std::string& from, const std::string& to);
// Says whether the file was still there.
bool remove_file(const std::string& path);

std::string hex(std::string_view bytes);
// Sixteen digits, so that names sort as their numbers do.
std::string hex(uint64_t number);
uint64_t random_number();

}  // namespace pdxfer
