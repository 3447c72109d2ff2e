#pragma once

// What a scheduler has to offer: its nodes as they are, and the steps to how they should be.

#include <memory>
#include <optional>
#include <sdcwatch/error.hpp>

#include "common/launcher.hpp"
#include "common/process.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

class SchedulerError : public Error {
 public:
  using Error::Error;
};

enum class Mark : std::uint8_t {
  kNone,
  kAvoided,  ///< It is filled last.
  kClosed,   ///< It takes no new work.
  kEmptied,  ///< Also, jobs that have opted in leave it.
};

struct SchedulerStep {
  std::string what;
  Words words{};  ///< If there are none, `what` is only a remark.
  std::string input{};
  bool moves_job = false;
};

/// It is given only names for which `is_host_name` holds. All of it throws `SchedulerError`.
class Scheduler {
 public:
  explicit Scheduler(const Settings& settings) : settings_(settings) {}
  virtual ~Scheduler() = default;

  /// Reads these nodes anew.
  virtual void read_nodes(const Words& names) = 0;
  /// Empty if it has no such node.
  virtual std::optional<std::vector<SchedulerStep>> steps_to(const Node& node, Mark mark) = 0;
  /// Those that move the jobs which have opted in.
  virtual std::vector<SchedulerStep> steps_to_empty(const std::string& /*node*/) { return {}; }

  /// Whether, when last read, our own mark kept new work off it, and nobody else had it out.
  virtual bool has_own_hold(const std::string& node) = 0;
  virtual bool is_vacant(const std::string& node) = 0;
  /// For a job that has failed on the node. Nothing unless it has opted in.
  virtual std::vector<SchedulerStep> steps_to_requeue(const std::string& /*node*/,
                                                      const std::string& /*job*/) {
    return {};
  }

  /// What it prints. It need not have been planned by `steps_to`.
  [[nodiscard]] std::string execute(const SchedulerStep& step) const {
    cli::Ended ended = cli::execute({step.words, step.input, settings_.scheduler_timeout_seconds});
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

std::unique_ptr<Scheduler> make_kubernetes(const Settings& settings);
std::unique_ptr<Scheduler> make_slurm(const Settings& settings);
std::unique_ptr<Scheduler> make_hook(const Settings& settings);

inline std::unique_ptr<Scheduler> make_scheduler(const Settings& settings) {
  return settings.scheduler == "kubernetes" ? make_kubernetes(settings)
         : settings.scheduler == "slurm"    ? make_slurm(settings)
                                            : make_hook(settings);
}

}  // namespace sdcwatch::fleet
