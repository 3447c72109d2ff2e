#pragma once

// Takes the `FileStamp` of a checkpoint. The job and the judge both use it, and stamps are stored,
// so what goes into one can never change.

#include <sys/stat.h>

#include <algorithm>
#include <optional>
#include <sdcwatch/detail/bits.hpp>
#include <sdcwatch/evidence/checkpoint.hpp>
#include <sdcwatch/evidence/file.hpp>
#include <sdcwatch/evidence/frame.hpp>

namespace sdcwatch::detail {

constexpr bool is_url(std::string_view path) noexcept {
  return path.find("://") != std::string_view::npos;
}

/// A checkpoint's path as it is stored: a URL, or absolute and without a final slash.
inline std::string full_path_of(const std::filesystem::path& where) {
  std::string path = is_url(where.native()) ? where : absolute(where).lexically_normal();
  if (path.size() > 1 && path.ends_with('/')) path.pop_back();
  return path;
}

/// Hashes a file's size and 9 evenly spaced blocks, which `read(offset, size)` gives. The last
/// block of a file from `torch.save` has checksums of its tensors.
template <class Read>
std::uint64_t sample_of(std::uint64_t bytes, Read&& read) {
  constexpr std::uint64_t kIntervals = 8;
  const std::uint64_t block = std::min<std::uint64_t>(bytes, 16 << 10);
  std::uint64_t hash = bytes;
  for (std::uint64_t i = 0; i <= kIntervals; ++i)
    hash = mix(hash, crc32c(read((bytes - block) * i / kIntervals, block)));
  return hash | 1;
}

/// The files that stand for a checkpoint's folder: up to 64 of those that hold its tensors. Scripts
/// add other files to such a folder after the save.
inline std::vector<std::filesystem::path> tensor_files_in(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  constexpr std::size_t kMaxFiles = 64;
  // Those of the first format that the folder has are taken. The last suffix is any file's.
  constexpr std::pair<std::string_view, int> kSuffixes[] = {{".distcp", 0},    {".metadata", 0},
                                                            {"_states.pt", 1}, {".safetensors", 2},
                                                            {".bin", 2},       {"", 3}};
  std::vector<std::pair<int, fs::path>> found;
  std::error_code error;
  for (fs::recursive_directory_iterator at(folder, error), end; !error && at != end;
       at.increment(error)) {
    if (at.depth() == 1) at.disable_recursion_pending();
    std::error_code ignored;
    if (!at->is_regular_file(ignored)) continue;
    const auto* suffix = std::ranges::find_if(
        kSuffixes, [&](const auto& each) { return at->path().native().ends_with(each.first); });
    found.emplace_back(suffix->second, at->path());
  }
  std::ranges::sort(found);
  std::vector<fs::path> files;
  for (const auto& [format, path] : found) {
    if (format == found[0].first && files.size() < kMaxFiles) files.push_back(path);
  }
  return files;
}

/// The size and time of a file. Of a folder, the total size and the newest time of its
/// `tensor_files_in`. Empty if nothing is at `path`.
inline std::optional<FileStamp> size_and_time_of(const std::filesystem::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return std::nullopt;
  if (!S_ISDIR(status.st_mode)) {
    const std::int64_t time = status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
    return FileStamp{static_cast<std::uint64_t>(status.st_size),
                     static_cast<std::uint64_t>(std::max<std::int64_t>(1, time))};
  }
  FileStamp total;
  for (const std::filesystem::path& file : tensor_files_in(path)) {
    const FileStamp each = size_and_time_of(file).value_or(FileStamp{});
    total = {total.bytes + each.bytes, std::max(total.modified_ns, each.modified_ns)};
  }
  return total;
}

/// The whole stamp, or as much as can be read. A folder's sample is that of its `.metadata`, in
/// which torch.distributed.checkpoint puts a random id.
inline FileStamp stamp_of(const std::filesystem::path& path) {
  FileStamp stamp = size_and_time_of(path).value_or(FileStamp{});
  try {
    const std::filesystem::path sampled = is_directory(path) ? path / ".metadata" : path;
    const std::uint64_t bytes = file_size(sampled);
    const File file = File::open(sampled);
    stamp.sample = sample_of(bytes, [&](std::uint64_t offset, std::size_t size) {
      std::string block(size, '\0');
      block.resize(file.read_at(offset, block.data(), size));
      return block;
    });
  } catch (const std::system_error&) {
    stamp.sample = 0;
  }
  return stamp;
}

}  // namespace sdcwatch::detail
