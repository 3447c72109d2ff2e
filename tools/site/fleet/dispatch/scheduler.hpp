#pragma once

// The interface to a cluster's scheduler. To add a scheduler, implement it, and list it in
// `make_scheduler` and in settings.cpp.

#include <iterator>
#include <memory>
#include <optional>
#include <sdcwatch/error.hpp>
#include <sstream>

#include "common/launcher.hpp"
#include "common/process.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

class SchedulerError : public Error {
 public:
  using Error::Error;
};

/// How the scheduler should treat a node, from the mildest to the strictest.
enum class Mark : std::uint8_t {
  kNone,
  kAvoided,  ///< It is filled last.
  kClosed,   ///< It takes no new work.
  kEmptied,  ///< It takes no new work, and jobs that have opted in are moved off it.
};

/// One command to run, with its description.
struct SchedulerStep {
  std::string what;
  Words words{};  ///< If there are none, `what` is only a remark.
  std::string input{};
  bool moves_job = false;
  bool is_alert = false;  ///< For a remark: a person has to act on it.
};

/// Reads nodes from a scheduler, and plans the commands that change them. Callers pass only names
/// for which `is_host_name` holds. Any function may throw `SchedulerError`.
class Scheduler {
 public:
  explicit Scheduler(const Settings& settings) : settings_(settings) {}
  virtual ~Scheduler() = default;

  /// Reads these nodes again. `steps_to` and `has_own_hold` answer from what was last read.
  virtual void read_nodes(const Words& names) = 0;
  /// The steps that give the node this mark, or nothing if the scheduler has no such node.
  virtual std::optional<std::vector<SchedulerStep>> steps_to(const Node& node, Mark mark) = 0;
  /// The steps that move the jobs which have opted in off the node.
  virtual std::vector<SchedulerStep> steps_to_empty(const std::string& /*node*/) { return {}; }

  /// Whether our own mark keeps new work off the node, and nobody else has taken it out.
  virtual bool has_own_hold(const std::string& node) = 0;
  /// Whether no job is left on the node.
  virtual bool is_vacant(const std::string& node) = 0;
  /// The steps that restart a job which has failed on the node. There are none unless it has opted
  /// in.
  virtual std::vector<SchedulerStep> steps_to_requeue(const std::string& /*node*/,
                                                      const std::string& /*job*/) {
    return {};
  }

  /// The nodes on which the owner has had a job within `stale_days`, as far as the scheduler
  /// remembers. The owner is a user's number, or in Kubernetes a namespace.
  virtual Words nodes_used_by(const std::string& /*owner*/) {
    throw SchedulerError("a hook cannot tell where jobs ran; set trust.command or trust.users");
  }

  /// Runs the step's command, and returns its output.
  [[nodiscard]] std::string execute(const SchedulerStep& step) const {
    cli::CommandResult ended =
        cli::execute({step.words, step.input, settings_.scheduler_timeout_seconds});
    if (!ended.failure.empty())
      throw SchedulerError(fmt::format("cannot {}: {}", step.what, ended.failure));
    return std::move(ended.out);
  }

 protected:
  [[nodiscard]] const Settings& settings() const noexcept { return settings_; }

 private:
  const Settings& settings_;
};

using cli::is_host_name;

inline Words operator+(Words first, const Words& more) {
  first.insert(first.end(), more.begin(), more.end());
  return first;
}

/// Splits a command's output at white space.
inline Words words_in(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::unique_ptr<Scheduler> make_kubernetes(const Settings& settings);
std::unique_ptr<Scheduler> make_slurm(const Settings& settings);
std::unique_ptr<Scheduler> make_hook(const Settings& settings);

inline std::unique_ptr<Scheduler> make_scheduler(const Settings& settings) {
  return settings.scheduler == "kubernetes" ? make_kubernetes(settings)
         : settings.scheduler == "slurm"    ? make_slurm(settings)
                                            : make_hook(settings);
}

}  // namespace sdcwatch::fleet
