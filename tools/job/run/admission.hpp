#pragma once

// Decides whether a new attempt may train: not on a proven card, and not from weights that a proof
// taints. The answer goes to the control file, where the ranks of a job under `on_fault=stop` wait
// for it before their first update.

#include <chrono>

#include "job/judging.hpp"

namespace sdcwatch::cli {

/// One attempt's wait for its answer.
class Applicant {
 public:
  /// `run` is the run id of its rank 0.
  explicit Applicant(std::uint64_t run) : run_(run) {}

  /// The attempt's logs, once all ranks have said what they start from. Otherwise null.
  const detail::Attempt* ready_in(const Follower& follower);

  [[nodiscard]] std::uint64_t run() const noexcept { return run_; }

 private:
  std::uint64_t run_;
  std::optional<std::chrono::steady_clock::time_point> whole_since_;
};

/// What speaks against an attempt.
struct Objections {
  std::vector<Finding> earlier;  ///< All findings on its devices, whether or not they convict one.
  std::vector<std::string> reasons{};
  bool is_tainted = false;
};

Objections objections_to(const detail::Attempt& logs, Follower& follower,
                         const std::string& folder);

/// Prints the reasons, and tells the ranks.
void answer(const detail::Attempt& logs, const Objections& objections, const std::string& folder);

}  // namespace sdcwatch::cli
