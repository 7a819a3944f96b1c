#include "store/table.h"

#include <algorithm>
#include <cstring>

namespace pdxfer {
namespace {

constexpr std::string_view kTableMagic = "PDXFERSG", kVersion1Magic = "PDXFERKV";
constexpr uint32_t kVersion = 2;
constexpr size_t kMostTableBytes = 16 << 10;

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::string_view bytes(size_t count) {
    if (count > rest_.size()) throw Damaged("its header is cut short");
    const auto taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T value() {
    T value;
    std::memcpy(&value, bytes(sizeof value).data(), sizeof value);
    return value;
  }

  std::string text() { return std::string(bytes(value<uint8_t>())); }
  std::string_view rest() const { return rest_; }

  void expect(std::string_view magic, uint32_t version) {
    if (!rest_.starts_with(magic)) throw Damaged("it has no header");
    bytes(magic.size());
    if (const auto found = value<uint32_t>(); found != version) {
      throw Damaged("it has format version " + std::to_string(found) + ", not " +
                    std::to_string(version));
    }
  }

 private:
  std::string_view rest_;
};

template <class T>
void append(std::string& out, const T& value) {
  out.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void append_text(std::string& out, const std::string& text) {
  append(out, uint8_t(text.size()));
  out += text;
}

Digest checksum_of(std::string_view bytes) {
  Checksum checksum;
  checksum.add(bytes.data(), bytes.size());
  return checksum.finish();
}

}  // namespace

std::string PageFolder::name(const std::string& key) const {
  return fingerprint + "/" + suffix + "/" + hex(key) + ".page";
}

std::string PageFolder::version_1_name(const std::string& key) const {
  return fingerprint + "/" + hex(key.substr(0, 1)) + "/" + hex(key) + "." + suffix + ".page";
}

Table Table::read(const File& file) {
  const struct stat status = file.status();
  if (!S_ISREG(status.st_mode)) throw Damaged("it is no regular file");
  const std::string bytes = file.read_start(std::min<size_t>(status.st_size, kMostTableBytes));
  Reader reader(bytes);
  reader.expect(kTableMagic, kVersion);
  if (const auto stored = reader.value<Digest>(); stored != checksum_of(reader.rest())) {
    throw Damaged("its table's checksum is wrong");
  }
  Table table;
  table.page_bytes = reader.value<uint64_t>();
  table.segment = reader.text();
  table.page_folder = {reader.text(), reader.text()};
  while (!reader.rest().empty()) {
    table.keys.push_back(reader.text());
    table.checksums.push_back(reader.value<Digest>());
  }
  if (!is_plain_name(table.segment) || !is_plain_name(table.page_folder.fingerprint) ||
      !is_plain_name(table.page_folder.suffix) || !table.page_bytes ||
      table.page_bytes % kDiskBlock) {
    throw Damaged("its table makes no sense");
  }
  return table;
}

std::string Table::encode() const {
  std::string body, out(kTableMagic);
  append(body, page_bytes);
  for (const auto* text : {&segment, &page_folder.fingerprint, &page_folder.suffix})
    append_text(body, *text);
  for (size_t slot = 0; slot < keys.size(); ++slot) {
    append_text(body, keys[slot]);
    append(body, checksums[slot]);
  }
  append(out, kVersion);
  append(out, checksum_of(body));
  return out + body;
}

std::optional<size_t> Table::slot_of(const std::string& key) const {
  const auto found = std::find(keys.begin(), keys.end(), key);
  if (found == keys.end()) return std::nullopt;
  return found - keys.begin();
}

Version1Header Version1Header::decode(std::string_view block) {
  Reader reader(block);
  reader.expect(kVersion1Magic, 1);
  const auto name_bytes = reader.value<uint32_t>();
  const auto page_bytes = reader.value<uint64_t>();
  const auto checksum = reader.value<Digest>();
  std::string name(reader.bytes(name_bytes));
  if (reader.rest().find_first_not_of('\0') != std::string_view::npos) {
    throw Damaged("its header is not this page's");
  }
  return {std::move(name), page_bytes, checksum};
}

bool is_plain_name(std::string_view name) {
  constexpr auto kAllowed = "abcdefghijklmnopqrstuvwxyz0123456789-./";
  return !name.empty() && name.find_first_not_of(kAllowed) == name.npos &&
         name.find("..") == name.npos;
}

}  // namespace pdxfer
