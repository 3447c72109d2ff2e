#pragma once

#include <sdcwatch/evidence/file.hpp>
#include <sdcwatch/evidence/safetensors.hpp>
#include <sdcwatch/verify/detail/check/check.hpp>
#include <sdcwatch/verify/detail/check/executor.hpp>

namespace sdcwatch::detail {

/// Keeps the operands of a rank's first few confirmed mismatches as safetensors files, for replays.
/// docs/formats.md has the format.
class OperandFiles {
 public:
  explicit OperandFiles(SharedState& shared) noexcept : shared_(shared) {}

  /// Copies the operands from the snapshot buffer to the host, and has the drain write them. It
  /// does nothing past `Config::max_capture_bytes`.
  void save(const OpCheck& check, std::string_view arguments, const Addresses& snapshot,
            Executor& executor) {
    const OpCall& call = check.call;
    std::uint64_t size = 0;
    for (const Operand& operand : call.operands())
      size += operand.is_read() ? extent_bytes(operand.matrix) : 0;
    if (files_ == kMaxFiles || size > shared_.config.max_capture_bytes - bytes_) return;
    bytes_ += size;

    std::string bytes(size, '\0');
    std::vector<StoredTensor> tensors;
    char* next = bytes.data();
    for (std::size_t i = 0; i < call.count; ++i) {
      if (!call.slots[i].is_read()) continue;
      const Matrix& matrix = call.slots[i].matrix;
      const std::uint64_t extent = extent_bytes(matrix);
      executor.download(snapshot[i], next, extent);
      const auto elements = static_cast<std::int64_t>(extent / size_of(matrix.dtype));
      tensors.push_back(
          {std::to_string(i), safetensors_name(matrix.dtype), {elements}, {next, extent}});
      next += extent;
    }
    bytes.insert(0, safetensors_header(kOperandsFormat, metadata_of(check, arguments), tensors));

    const Identity& who = shared_.identity;
    std::filesystem::path path = shared_.config.out / "captures" /
                                 fmt::format("rank{:05}-{:016x}-step{}-{}.safetensors", who.rank,
                                             who.run, check.entry.step, files_++);
    shared_.drain.post([path = std::move(path), bytes = std::move(bytes)] {
      try {
        write_whole(path, bytes, 0600);
      } catch (const std::system_error& error) {
        warn(fmt::format("the operands of a mismatch are not kept: {}", error.what()));
      }
    });
  }

 private:
  static constexpr int kMaxFiles = 4;

  /// The shapes of all operands, as a JSON array.
  static std::string layouts_of(const OpCall& call) {
    constexpr std::string_view kAccesses[] = {"read", "write", "update"};
    std::string list;
    for (const Operand& operand : call.operands()) {
      const Matrix& m = operand.matrix;
      list += fmt::format(
          R"({}{{"access":"{}","dtype":"{}","sizes":[{},{},{}],"strides":[{},{},{}],"alignment":{}}})",
          list.empty() ? "" : ",", kAccesses[static_cast<int>(operand.access)], name_of(m.dtype),
          m.batches, m.rows, m.columns, m.batch_stride, m.row_stride, m.column_stride,
          reinterpret_cast<std::uintptr_t>(m.data) % 256);
    }
    return '[' + list + ']';
  }

  [[nodiscard]] Metadata metadata_of(const OpCheck& check, std::string_view arguments) const {
    Metadata metadata;
    const auto add = [&](const char* key, const auto& value) {
      metadata.emplace_back(key, fmt::format("{}", value));
    };
    const Identity& who = shared_.identity;
    add("run", fmt::format("{:016x}", who.run));
    add("job_id", who.job_id);
    add("rank", who.rank);
    add("node_id", who.node_id);
    add("gpu_uuid", who.gpu_uuid);
    add("step", check.entry.step);
    add("site", check.entry.site);
    add("method", name_of(check.entry.method));
    add("changes", int{check.entry.transform});
    add("operation", check.call.name);
    add("arguments", arguments);
    add("operands", layouts_of(check.call));
    if (const std::optional<GemmForm>& gemm = check.call.gemm) {
      constexpr std::string_view kAccumulations[] = {"unknown", "fp32", "tf32", "fp64"};
      add("alpha", gemm->alpha);
      add("beta", gemm->beta);
      add("accumulation", kAccumulations[static_cast<int>(gemm->accumulation)]);
    }
    return metadata;
  }

  SharedState& shared_;
  int files_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace sdcwatch::detail
