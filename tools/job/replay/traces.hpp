#pragma once

// A trace has the digest of every op's result in every run of a replay. This file has the types of
// traces, and measures how two results of one op differ.

#include <map>
#include <numeric>
#include <optional>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/scan/detail/element.hpp>
#include <string>
#include <vector>

namespace sdcwatch::cli {

/// Where a replay ran.
struct DeviceId {
  std::string node_id;
  std::string gpu_uuid;
  std::string pci_address;

  /// A card keeps its UUID, whatever a launcher calls its node.
  [[nodiscard]] bool is(const DeviceId& other) const noexcept {
    return gpu_uuid == other.gpu_uuid && (!gpu_uuid.empty() || node_id == other.node_id);
  }
};

/// One result of one operation.
struct TracedOp {
  enum Determinism : std::uint8_t {
    kExact,       ///< Torch promises the same bits each time.
    kInexact,     ///< Torch has no deterministic kernel for it.
    kOpaque,      ///< It is, or reads, the result of a kernel outside torch.
    kCollective,  ///< Other members had a part in it.
  };

  std::string name;
  std::string module;
  std::string phase;
  std::uint64_t call = 0;
  std::string shape;
  Determinism determinism = kExact;

  [[nodiscard]] std::string site() const {
    return fmt::format("{} in {}, {}", name, module.empty() ? "the model" : module, phase);
  }
};

/// The full result of one op, kept so that its bits can be compared.
struct KeptResult {
  std::size_t op = 0;
  Dtype dtype = Dtype::kInt8;
  std::string bytes;
};

/// The trace of one member of a capture, which is one rank's share of the work.
struct MemberTrace {
  std::string subject;  ///< The same for traces of the same work.
  int rank = 0;
  std::uint64_t step = 0;
  DeviceId device;
  std::map<std::string, std::string> platform;  ///< Versions and settings that can change results.
  std::vector<TracedOp> ops;
  std::size_t runs = 0;
  std::vector<std::uint64_t> results;   ///< Digests, run after run.
  std::vector<std::uint64_t> operands;  ///< Hashes of each op's name and what it was given.
  std::optional<KeptResult> kept;
  std::optional<bool> shows_symptom;    ///< It gave the NaN or spike that the job saw.
  std::optional<bool> matches_job;      ///< Its outputs have the digests of the job's.
  std::vector<std::string> notes;       ///< How the replay differs from the job's step.
  std::vector<std::string> neighbours;  ///< The UUIDs of the GPUs on its node.

  /// The first op at which `run` differs from the first run of `other`, or `ops.size()`.
  [[nodiscard]] std::size_t first_difference(std::size_t run,
                                             const MemberTrace& other) const noexcept {
    const std::size_t shared = std::min(ops.size(), other.ops.size());
    std::size_t op = 0;
    while (op < shared && results[run * ops.size() + op] == other.results[op]) ++op;
    return op;
  }

  /// The first op at which its runs differ among themselves, or `ops.size()`.
  [[nodiscard]] std::size_t first_unstable_op() const noexcept {
    std::size_t until = ops.size();
    for (std::size_t run = 1; run < runs; ++run)
      until = std::min(until, first_difference(run, *this));
    return until;
  }
};

/// The traces of all members of a capture, by rank.
struct Trace {
  std::string path;
  std::vector<MemberTrace> members;
};

/// How two results of one op differ.
struct Deviation {
  std::uint64_t elements = 0;  ///< How many differ.
  std::uint64_t of = 0;        ///< How many there are.
  std::uint64_t first_element = 0;
  std::uint64_t bits = 0;               ///< Those that differ in any element.
  double largest = 0;                   ///< Of the finite differences.
  std::uint64_t non_finite = 0;         ///< Elements that are NaN or Inf on one side.
  std::optional<std::uint64_t> period;  ///< Divides all distances between differing elements.
};

/// The two results must have the same type and size.
inline Deviation deviation_of(const KeptResult& one, const KeptResult& other) {
  const std::size_t size = detail::size_of(one.dtype);
  Deviation found{.of = one.bytes.size() / size, .period = {}};
  std::uint64_t divisor = 0;
  for (std::uint64_t i = 0; i < found.of; ++i) {
    std::uint64_t words[2] = {};
    std::memcpy(&words[0], one.bytes.data() + i * size, size);
    std::memcpy(&words[1], other.bytes.data() + i * size, size);
    if (words[0] == words[1]) continue;
    if (found.elements++ == 0) found.first_element = i;
    divisor = std::gcd(divisor, i - found.first_element);
    found.bits |= words[0] ^ words[1];
    const auto value = [&](std::uint64_t word) {
      const auto top = static_cast<std::int64_t>(word << (64 - 8 * size));
      return detail::is_float(one.dtype) ? detail::value_at(&word, one.dtype)
                                         : static_cast<double>(top >> (64 - 8 * size));
    };
    const double distance = std::abs(value(words[0]) - value(words[1]));
    found.non_finite += std::isfinite(distance) ? 0 : 1;
    if (std::isfinite(distance)) found.largest = std::max(found.largest, distance);
  }
  // Give a period only if chance would produce it at most 1 time in 100.
  if (found.elements > 2 && divisor > 1 &&
      std::pow(static_cast<double>(divisor), static_cast<double>(found.elements - 2)) >= 100) {
    found.period = divisor;
  }
  return found;
}

inline std::string describe(const Deviation& deviation) {
  std::string text = fmt::format("{} of {} elements differ", deviation.elements, deviation.of);
  if (deviation.non_finite != deviation.elements)
    text += fmt::format(", by up to {:.3g}", deviation.largest);
  text += fmt::format(" (bits {:#x})", deviation.bits);
  if (deviation.non_finite != 0) text += fmt::format(", {} as NaN or Inf", deviation.non_finite);
  text += fmt::format(", from element {}", deviation.first_element);
  return deviation.period ? fmt::format("{} with a period of {}", text, *deviation.period) : text;
}

}  // namespace sdcwatch::cli
