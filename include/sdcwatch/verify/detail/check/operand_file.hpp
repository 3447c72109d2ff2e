#pragma once

// The operands of a mismatch, as a safetensors file. docs/verify.md has the format.

#include <sdcwatch/evidence/file.hpp>
#include <sdcwatch/evidence/safetensors.hpp>
#include <sdcwatch/monitor/detail/shared_state.hpp>
#include <sdcwatch/verify/detail/check/executor.hpp>
#include <sdcwatch/verify/detail/op/op_call.hpp>

namespace sdcwatch::detail {

/// Bytes past ASCII stand for themselves, as code points: a name need not be UTF-8.
inline std::string json_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool is_plain = byte >= 0x20 && byte < 0x7f && c != '"' && c != '\\';
    quoted += is_plain ? std::string(1, c) : fmt::format("\\u{:04x}", byte);
  }
  return quoted + '"';
}

class OperandFiles {
 public:
  explicit OperandFiles(SharedState& channel) noexcept : channel_(channel) {}

  /// Copies the operands to the host, and leaves the writing to the drain.
  void save(const CheckEntry& trial, const OpCall& call, std::string_view arguments,
            const Addresses& vault, Executor& executor) {
    std::uint64_t size = 0;
    for (const Operand& operand : call.operands())
      size += operand.is_read() ? extent_bytes(operand.matrix) : 0;
    if (files_ == kMaxFiles || size > channel_.config.max_capture_bytes - bytes_) return;
    bytes_ += size;
    std::string bytes;
    bytes.reserve(size);
    for (std::size_t i = 0; i < call.count; ++i) {
      if (!call.slots[i].is_read()) continue;
      const std::size_t begin = bytes.size();
      bytes.resize(begin + extent_bytes(call.slots[i].matrix));
      executor.download(vault[i], bytes.data() + begin, bytes.size() - begin);
    }
    bytes.insert(0, header(trial, call, arguments, bytes));
    const Identity& who = channel_.identity;
    std::filesystem::path path = channel_.config.out / "captures" /
                                 fmt::format("rank{:05}-{:016x}-step{}-{}.safetensors", who.rank,
                                             who.run, trial.step, files_++);
    const std::lock_guard lock(channel_.mutex);
    channel_.chores.emplace_back(
        [path = std::move(path), bytes = std::move(bytes)] { write(path, bytes); });
  }

 private:
  static constexpr int kMaxFiles = 4;

  [[nodiscard]] std::string header(const CheckEntry& trial, const OpCall& call,
                                   std::string_view arguments, std::string_view data) const {
    constexpr std::string_view kTypes[] = {"F32", "BF16", "F16", "F8_E4M3", "F8_E5M2",
                                           "F64", "I8",   "I16", "I32",     "I64"};
    constexpr std::string_view kAccesses[] = {"read", "write", "update"};
    std::string tensors;
    std::string operands;
    std::string digests;
    std::uint64_t offset = 0;
    for (std::size_t i = 0; i < call.count; ++i) {
      const Matrix& m = call.slots[i].matrix;
      operands += fmt::format(
          R"({}{{"access":"{}","dtype":"{}","sizes":[{},{},{}],"strides":[{},{},{}],"alignment":{}}})",
          i == 0 ? "" : ",", kAccesses[static_cast<int>(call.slots[i].access)], name_of(m.dtype),
          m.batches, m.rows, m.columns, m.batch_stride, m.row_stride, m.column_stride,
          reinterpret_cast<std::uintptr_t>(m.data) % 256);
      if (!call.slots[i].is_read()) continue;
      const std::uint64_t begin = std::exchange(offset, offset + extent_bytes(m));
      tensors += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", i,
                             kTypes[static_cast<int>(m.dtype)], extent_bytes(m) / size_of(m.dtype),
                             begin, offset);
      digests += fmt::format(R"({}"{}":"{}")", digests.empty() ? "" : ",", i,
                             digest_text(data.substr(begin, offset - begin)));
    }
    const Identity& who = channel_.identity;
    std::string fields = R"("format":"sdcwatch-operands","version":"1")";
    const auto add = [&](std::string_view key, const auto& value) {
      fields += fmt::format(R"(,"{}":{})", key, json_string(fmt::format("{}", value)));
    };
    add("digests", '{' + digests + '}');
    add("run", fmt::format("{:016x}", who.run));
    add("job_id", who.job_id);
    add("rank", who.rank);
    add("node_id", who.node_id);
    add("gpu_uuid", who.gpu_uuid);
    add("step", trial.step);
    add("site", trial.site);
    add("method", name_of(trial.method));
    add("changes", int{trial.transform});
    add("operation", call.name);
    add("arguments", arguments);
    add("operands", '[' + operands + ']');
    if (call.gemm) {
      add("alpha", call.gemm->alpha);
      add("beta", call.gemm->beta);
      constexpr std::string_view kAccumulations[] = {"unknown", "fp32", "tf32", "fp64"};
      add("accumulation", kAccumulations[static_cast<int>(call.gemm->accumulation)]);
    }
    std::string json = fmt::format(R"({}{:016}",{}}}{}}})", kSealStart, 0, fields, tensors);
    json.resize(ceil_div(json.size(), 8) * 8, ' ');
    const std::uint64_t length = json.size();
    return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + sealed(json);
  }

  static void write(const std::filesystem::path& path, std::string_view bytes) {
    try {
      write_whole(path, bytes, 0600);
    } catch (const std::system_error& error) {
      warn(fmt::format("the operands of a mismatch are not kept: {}", error.what()));
    }
  }

  SharedState& channel_;
  int files_ = 0;
  std::uint64_t bytes_ = 0;
};

}  // namespace sdcwatch::detail
