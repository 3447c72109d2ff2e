// The `Scheduler` that calls a site's own command. docs/fleet.md has the command's protocol.

#include <sstream>

#include "scheduler.hpp"

namespace sdcwatch::fleet {
namespace {

class Hook final : public Scheduler {
 public:
  using Scheduler::Scheduler;

  void read_nodes(const Words& /*names*/) override {}

  std::optional<std::vector<SchedulerStep>> steps_to(const Node& node, Mark mark) override {
    const std::string state = ask("get", node.id);
    if (state == "unknown") return std::nullopt;
    if (std::ranges::count(kStateNames, state) == 0)
      throw SchedulerError(fmt::format(
          "the hook must print the state of {}, or unknown, but printed '{:.40}'", node.id, state));
    const std::string wanted(name_of(mark == Mark::kNone ? State::kHealthy : node.state));
    if (state == wanted) return std::vector<SchedulerStep>();
    return std::vector<SchedulerStep>{
        {"set it " + wanted, settings().hook + Words{"set", node.id, wanted}, node.reason + '\n'}};
  }

  bool has_own_hold(const std::string& node) override {
    const std::string state = ask("get", node);
    return state == name_of(State::kDerated) || state == name_of(State::kQuarantined);
  }

  bool is_vacant(const std::string& node) override {
    const std::string answer = ask("vacant", node);
    if (answer != "yes" && answer != "no")
      throw SchedulerError(fmt::format(
          "the hook must print yes or no to 'vacant {}', but printed '{:.40}'", node, answer));
    return answer == "yes";
  }

 private:
  /// Runs the hook, and returns the first word that it prints.
  [[nodiscard]] std::string ask(const char* question, const std::string& node) const {
    std::string word;
    std::istringstream(
        execute({"ask the hook about " + node, settings().hook + Words{question, node}})) >>
        word;
    return word;
  }
};

}  // namespace

std::unique_ptr<Scheduler> make_hook(const Settings& settings) {
  return std::make_unique<Hook>(settings);
}

}  // namespace sdcwatch::fleet
