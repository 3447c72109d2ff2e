#pragma once

// An operation, as a hook describes it for verifying.

#include <array>
#include <cstdlib>
#include <memory>
#include <optional>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/error.hpp>
#include <sdcwatch/evidence/entry.hpp>
#include <sdcwatch/monitor/detail/record/device.hpp>
#include <sdcwatch/verify/detail/op/kernel_kind.hpp>
#include <sdcwatch/verify/detail/passes/pass.hpp>

namespace sdcwatch::detail {

inline constexpr std::size_t kMaxOperands = 48;

/// A set of operands, with one bit for each.
using OperandSet = std::uint64_t;

/// The address of each operand.
using Addresses = std::array<void*, kMaxOperands>;

/// One buffer of an operation.
struct Operand {
  Matrix matrix{};
  Access access = Access::kRead;
  bool is_shared = false;     ///< Other streams may update it meanwhile.
  bool is_allocated = false;  ///< A result for which each run takes memory of its own.
  /// A result that the second run allocates full of ones. What is still so, or NaN, was not
  /// written.
  bool is_poisoned = false;
  /// The operation may leave parts of it alone, and other streams may be writing those. So an
  /// element that the second run has not changed is not compared.
  bool is_partly_updated = false;

  [[nodiscard]] bool is_read() const noexcept { return access != Access::kWrite; }
  [[nodiscard]] bool is_written() const noexcept { return access != Access::kRead; }
  [[nodiscard]] bool is_compared() const noexcept { return is_written() && !is_shared; }
  [[nodiscard]] Matrix at(const void* address) const noexcept {
    Matrix moved = matrix;
    moved.data = address;
    return moved;
  }
};

/// A tensor as a matrix of one row. One that is not aligned to its elements counts as bytes.
inline Matrix as_matrix(const Tensor& tensor) noexcept {
  const bool aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0;
  return {tensor.data, aligned ? tensor.dtype : Dtype::kInt8, 1,
          aligned ? tensor.count : tensor.size_bytes()};
}

struct OpCall;

/// Runs an operation again, on other buffers. Each hook implements it for its own kind of call.
class Rerun {
 public:
  virtual ~Rerun() = default;
  /// Queues one run. It may put a `kWrite` result elsewhere, with the same strides, and say so in
  /// `addresses`. That memory lasts until the next run, in stream order. Throws if the run fails.
  virtual void run(Addresses& addresses, Stream stream) = 0;
  /// Lets go of that memory.
  virtual void release() noexcept {}
  /// A copy that outlives the job's call, or null. Without one, the reruns of a mismatch must wait
  /// for the next identical call.
  [[nodiscard]] virtual std::shared_ptr<Rerun> keep() const { return nullptr; }
  /// Like `keep`, but the copy may run at any time and in any stream, as it must for a CUDA graph
  /// or a set of SMs. It may add to `call` what it needs for that.
  [[nodiscard]] virtual std::shared_ptr<Rerun> detach(OpCall& /*call*/) { return keep(); }
  /// The other arguments, as a JSON value, for the file of a mismatch's operands.
  [[nodiscard]] virtual std::string arguments() const { return "null"; }
};

/// Thrown to skip one check, as for lack of memory. That lowers the coverage, but is no gap.
class CheckSkipped : public Error {
 public:
  explicit CheckSkipped(const std::string& why, Obstacle cause = Obstacle::kMemory)
      : Error(why), obstacle(cause) {}

  Obstacle obstacle;
};

/// What makes an operation a GEMM: result = alpha · left · right + beta · addend. The addend is the
/// result's old content, or else an operand of the result's shape.
struct GemmForm {
  enum Place : std::uint8_t { kLeft, kRight, kResult, kAddend };
  enum Formula : std::uint8_t {
    kPlain,
    kUnbounded,  ///< Scaled by factors that only the device knows, or of an unknown precision.
    kOpaque,     ///< It has an epilogue, or nothing says whether it has an addend.
  };

  double alpha = 1;
  double beta = 0;
  Accumulation accumulation = Accumulation::kUnknown;
  Formula formula = kPlain;
};

/// Whether a variable has cuBLAS or oneDNN use another precision than a call asks for.
inline bool is_precision_overridden() noexcept {
  static const bool overridden =
      std::ranges::any_of(std::array{"NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION",
                                     "CUBLAS_EMULATE_DOUBLE_PRECISION",
                                     "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"},
                          [](const char* name) {
                            const char* value = std::getenv(name);
                            return value != nullptr && std::string_view(value) != "0";
                          });
  return overridden;
}

/// What is known beforehand about the order in which a kernel sums.
enum class SumOrder : std::uint8_t {
  kFixed,
  kUnknown,  ///< It may vary between runs. If so, it does on every rank with the same shapes.
  kTuned,    ///< It may vary on some ranks alone, since each chooses its own algorithm.
  kByData,   ///< It varies where indices repeat, and a result may then be anything.
};

/// One call of an operation: its name, its buffers, and hashes of its other arguments.
struct OpCall {
  std::string name;
  std::string place{};         ///< Such as a layer's name, if known.
  std::uint64_t setting = 0;   ///< A hash of all else that may choose another kernel.
  std::uint64_t identity = 0;  ///< A hash of all else that the result depends on.
  std::uint64_t variant = 0;   ///< A hash of the kernel's code, where one name has several.
  std::optional<GemmForm> gemm{};
  SumOrder order = SumOrder::kFixed;
  /// If the operation treats all rows alike and apart: the operands that have those rows.
  OperandSet by_rows = 0;
  /// Why it is out of reach, if its hook gives up on it.
  Obstacle obstacle = Obstacle::kArguments;
  KernelKind* kind = nullptr;
  /// False if a run can take no copy in place of some operand that it only reads.
  bool is_portable = true;
  bool is_in_graph = false;  ///< A replay makes the first run, and the others are eager.
  /// No block of its kernels waits for another, so they end however few SMs they get.
  bool has_independent_blocks = false;
  Stream stream = nullptr;
  std::array<Operand, kMaxOperands> slots{};
  std::size_t count = 0;

  void add(const Matrix& matrix, Access access) {
    if (count == kMaxOperands)
      throw ConfigError(fmt::format("'{}' may have {} buffers at most", name, kMaxOperands));
    if (matrix.dtype > Dtype::kInt64) throw ConfigError("a buffer's type is not a Dtype");
    slots[count++] = {matrix, access};
  }

  [[nodiscard]] std::span<const Operand> operands() const noexcept { return {slots.data(), count}; }

  [[nodiscard]] Addresses addresses() const noexcept {
    Addresses all{};
    for (std::size_t i = 0; i < count; ++i) all[i] = const_cast<void*>(slots[i].matrix.data);
    return all;
  }

  [[nodiscard]] bool is_plain_gemm() const noexcept {
    return gemm && gemm->formula == GemmForm::kPlain;
  }

  /// The place of a GEMM's addend, if it has one.
  [[nodiscard]] std::optional<std::size_t> addend() const noexcept {
    if (!gemm || gemm->formula == GemmForm::kOpaque || gemm->beta == 0) return std::nullopt;
    return slots[GemmForm::kResult].is_read() ? GemmForm::kResult : GemmForm::kAddend;
  }

  /// What becomes of an operand in a run under `transform`.
  [[nodiscard]] Transform applied_to(std::size_t i, Transform transform) const noexcept {
    const bool follows = gemm ? i == GemmForm::kLeft || i == GemmForm::kResult || i == addend()
                              : (by_rows >> i & 1) != 0;
    return follows ? transform : Transform{0};
  }

  /// The share of the compared bytes that are in `some`.
  [[nodiscard]] double share_of(OperandSet some) const noexcept {
    double bytes[2] = {};
    for (std::size_t i = 0; i < count; ++i) {
      const Matrix& m = slots[i].matrix;
      if (slots[i].is_compared())
        bytes[some >> i & 1] += static_cast<double>(elements_in(m) * size_of(m.dtype));
    }
    return bytes[1] == 0 ? 0 : bytes[1] / (bytes[0] + bytes[1]);
  }

  /// Its work, as far as the operands show it.
  [[nodiscard]] OpWork work() const noexcept {
    OpWork work{1};
    for (const Operand& operand : operands())
      work.bytes +=
          static_cast<double>(elements_in(operand.matrix) * size_of(operand.matrix.dtype));
    const Matrix& left = slots[GemmForm::kLeft].matrix;
    if (gemm) {
      work.flops = product_flops(static_cast<double>(elements_in(slots[GemmForm::kResult].matrix)),
                                 static_cast<double>(left.columns), size_of(left.dtype));
    }
    return work;
  }

  /// See `CheckEntry::op_key`.
  [[nodiscard]] std::uint64_t op_key(std::uint64_t platform) const noexcept {
    return mix(hash_text(name) + variant, slots[0].matrix.dtype, platform);
  }

  /// The part of `signature` that is known before the first run.
  [[nodiscard]] std::uint64_t input_signature() const noexcept {
    return mix(hash_text(name), setting, elements_in(slots[0].matrix),
               gemm ? slots[1].matrix.columns : 0);
  }

  /// See `CheckEntry::signature`. The results must have been added.
  [[nodiscard]] std::uint64_t signature(std::uint64_t platform) const noexcept {
    std::uint64_t hash = mix(op_key(platform), is_in_graph ? ~setting : setting);
    if (gemm) {
      hash = mix(hash, bit_cast<std::uint64_t>(gemm->alpha), bit_cast<std::uint64_t>(gemm->beta),
                 gemm->accumulation, gemm->formula, overlap(0, 1));
    }
    for (const Operand& operand : operands()) {
      const Matrix& m = operand.matrix;
      hash = mix(hash, operand.access, m.dtype, m.batches, m.rows, m.columns, m.batch_stride,
                 m.row_stride, m.column_stride,
                 operand.is_allocated ? 0 : reinterpret_cast<std::uintptr_t>(m.data) % 64);
    }
    return hash;
  }

  [[nodiscard]] bool overlap(std::size_t i, std::size_t j) const noexcept {
    const auto begin = [&](std::size_t k) {
      return reinterpret_cast<std::uintptr_t>(slots[k].matrix.data);
    };
    const auto end = [&](std::size_t k) { return begin(k) + extent_bytes(slots[k].matrix); };
    return std::max(begin(i), begin(j)) < std::min(end(i), end(j));
  }

  /// Whether a second run can work on copies: no buffer that is written may overlap any other.
  [[nodiscard]] bool is_separable() const noexcept {
    for (std::size_t i = 0; i < count; ++i) {
      const Matrix& m = slots[i].matrix;
      if (reinterpret_cast<std::uintptr_t>(m.data) % size_of(m.dtype) != 0) return false;
      if (overlaps_itself(m) ||
          (slots[i].is_written() && elements_in(StridedView(m).matrix) != elements_in(m)))
        return false;
      for (std::size_t j = 0; slots[i].is_written() && m.data != nullptr && j < count; ++j) {
        // Each run allocates such results anew, and they may be interleaved.
        if (slots[i].is_allocated && slots[j].is_allocated) continue;
        if (i != j && slots[j].matrix.data != nullptr && overlap(i, j)) return false;
      }
    }
    return true;
  }

  /// Such as "128x64 by 64x256 bf16".
  [[nodiscard]] std::string shape() const {
    const Matrix& a = slots[0].matrix;
    if (!gemm) return fmt::format("{} {}", elements_in(a), name_of(a.dtype));
    const Matrix& b = slots[GemmForm::kRight].matrix;
    return fmt::format("{}{}x{} by {}x{} {}", a.batches > 1 ? fmt::format("{} of ", a.batches) : "",
                       a.rows, a.columns, b.rows, b.columns, name_of(a.dtype));
  }
};

constexpr bool fit_together(const Matrix& a, const Matrix& b, const Matrix& d) noexcept {
  return a.rows == d.rows && a.columns == b.rows && b.columns == d.columns &&
         a.batches == d.batches && b.batches == d.batches;
}

/// Adds a GEMM's three matrices to a call. Throws if their shapes do not fit together.
inline void describe_gemm(OpCall& call, const Gemm& gemm) {
  const auto& [a, b, d, alpha, beta, accumulation] = gemm;
  if (!fit_together(a, b, d)) {
    throw ConfigError(fmt::format("'{}' cannot multiply {}x{}x{} by {}x{}x{} into {}x{}x{}",
                                  call.name, a.batches, a.rows, a.columns, b.batches, b.rows,
                                  b.columns, d.batches, d.rows, d.columns));
  }
  if (elements_in(a) != 0 && elements_in(b) != 0) call.gemm = {alpha, beta, accumulation};
  call.add(a, Access::kRead);
  call.add(b, Access::kRead);
  call.add(d, beta != 0 ? Access::kUpdate : Access::kWrite);
}

}  // namespace sdcwatch::detail
