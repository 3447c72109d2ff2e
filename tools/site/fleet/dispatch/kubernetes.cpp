// The `Scheduler` for Kubernetes. It goes through kubectl, which supports every way of logging in
// to a cluster.

#include <fmt/ranges.h>

#include "common/text.hpp"
#include "scheduler.hpp"

namespace sdcwatch::fleet {
namespace {

class Kubernetes final : public Scheduler {
 public:
  using Scheduler::Scheduler;

  /// kubectl makes a request for each name, and after 10 it allows itself only 5 a second. So each
  /// run of it gets a batch. Listing all nodes would need a wider role.
  void read_nodes(const Words& names) override {
    constexpr std::ptrdiff_t kBatch = 10;
    for (const std::string& name : names) nodes_.erase(name);
    for (auto next = names.begin(); next != names.end();) {
      const auto first = std::exchange(next, next + std::min(kBatch, names.end() - next));
      for (Json& node : get("nodes", Words{"--ignore-not-found", "--show-managed-fields"} +
                                         Words(first, next))) {
        const std::string name = at(node, "/metadata/name");
        node.erase("status");  // It is large, and not needed.
        nodes_[name] = std::move(node);
      }
    }
  }

  std::optional<std::vector<SchedulerStep>> steps_to(const Node& node, Mark mark) override {
    const auto found = nodes_.find(node.id);
    if (found == nodes_.end()) return std::nullopt;
    std::vector<SchedulerStep> steps;
    Patch patch{found->second};
    label(patch, node, mark);
    taint(patch, node, mark);
    if (!cordon(patch, mark) && mark < Mark::kEmptied)
      steps.push_back({"someone else has cordoned it, and that stays"});
    if (!patch.changes.empty()) {
      // The version makes the patch fail if anyone has changed the node since it was read.
      patch.body["metadata"]["resourceVersion"] = at(patch.node, "/metadata/resourceVersion");
      steps.push_back({fmt::format("{}", fmt::join(patch.changes, ", ")),
                       settings().kubectl + Words{"patch", "node", node.id, "--type=merge",
                                                  "--field-manager=sdcwatch",
                                                  "--patch=" + cli::serialise(patch.body)}});
    }
    return steps;
  }

  std::vector<SchedulerStep> steps_to_empty(const std::string& node) override {
    std::vector<SchedulerStep> steps;
    if (!may_have_opted_in_pod(node)) return steps;
    for (const Json& pod : job_pods_on(node)) {
      if (at(pod, "/metadata/annotations/sdcwatch~1evict-after-proof") != "true" ||
          !at(pod, "/metadata/deletionTimestamp").is_null())
        continue;
      const std::string space = at(pod, "/metadata/namespace");
      const std::string name = at(pod, "/metadata/name");
      Json eviction = {{"apiVersion", "policy/v1"}, {"kind", "Eviction"}};
      eviction["metadata"]["name"] = name;
      eviction["deleteOptions"]["preconditions"]["uid"] = at(pod, "/metadata/uid");
      steps.push_back(
          {fmt::format("evict pod {}/{}", space, name),
           settings().kubectl +
               Words{"create",
                     fmt::format("--raw=/api/v1/namespaces/{}/pods/{}/eviction", space, name),
                     "--filename=-"},
           eviction.dump(), true});
    }
    return steps;
  }

  bool has_own_hold(const std::string& name) override {
    const auto found = nodes_.find(name);
    if (found == nodes_.end()) return false;
    const Json taints = at(found->second, "/spec/taints");
    Patch unsent{found->second};
    return cordon(unsent, Mark::kClosed) &&
           std::any_of(taints.begin(), taints.end(), [](const Json& taint) {
             return at(taint, "/key") == kState && at(taint, "/effect") == "NoSchedule";
           });
  }

  /// A Deployment's pod never ends by itself, and is replaced if a reboot ends it. So it counts
  /// only if it may use a GPU.
  bool is_vacant(const std::string& node) override {
    return std::ranges::all_of(job_pods_on(node), [](const Json& pod) {
      return at(pod, "/metadata/ownerReferences/0/kind") == "ReplicaSet" && !may_use_gpu(pod);
    });
  }

  /// Kubernetes knows only the pods that have not been deleted. Any pod may name its node, so it
  /// counts only once a container of it has started there.
  Words nodes_used_by(const std::string& owner) override {
    const auto has_started = [](const Json& container) {
      return !at(container, "/state/running").is_null() ||
             at(container, "/state/terminated/startedAt").is_string();
    };
    Words names;
    for (const Json& pod : get("pods", {"--namespace=" + owner})) {
      const Json node = at(pod, "/spec/nodeName");
      const Json phase = at(pod, "/status/phase");
      bool has_run = phase == "Running" || phase == "Succeeded";
      for (const char* key : {"/status/initContainerStatuses", "/status/containerStatuses"}) {
        const Json containers = at(pod, key);
        has_run = has_run || std::any_of(containers.begin(), containers.end(), has_started);
      }
      if (has_run && node.is_string()) names.push_back(node);
    }
    return names;
  }

 private:
  using Json = nlohmann::json;
  static constexpr const char* kState = "sdcwatch/state";

  /// A merge patch for one node, with a description of each change in it.
  struct Patch {
    const Json& node;
    Json body{};
    Words changes{};
  };

  /// The value at a JSON pointer, or null if there is none.
  static Json at(const Json& object, const char* path) {
    const Json::json_pointer pointer(path);
    return object.contains(pointer) ? object.at(pointer) : Json();
  }

  [[nodiscard]] Json get(const std::string& kind, const Words& more) const {
    const std::string text =
        execute({"read Kubernetes' " + kind,
                 settings().kubectl + Words{"get", kind, "--output=json"} + more});
    if (text.empty()) return Json::array();
    Json found = Json::parse(text, nullptr, false);
    if (!found.is_object()) throw SchedulerError("kubectl's output is not JSON");
    return found.contains("items") ? std::move(found["items"]) : Json::array({std::move(found)});
  }

  static void label(Patch& patch, const Node& node, Mark mark) {
    const Json state = mark == Mark::kNone ? Json() : Json(name_of(node.state));
    if (at(patch.node, "/metadata/labels/sdcwatch~1state") == state) return;
    patch.body["metadata"]["labels"][kState] = state;
    patch.body["metadata"]["annotations"]["sdcwatch/reason"] =
        mark == Mark::kNone ? Json() : Json(node.reason);
    patch.changes.push_back(mark == Mark::kNone ? "remove the label"
                                                : fmt::format("label it {}", name_of(node.state)));
  }

  /// Sets or removes our taint. A patch replaces the whole list, so the others' taints are sent
  /// along.
  static void taint(Patch& patch, const Node& node, Mark mark) {
    const char* effect = mark == Mark::kAvoided ? "PreferNoSchedule" : "NoSchedule";
    Json wanted = Json::array();
    if (mark != Mark::kNone)
      wanted.push_back({{"key", kState}, {"value", name_of(node.state)}, {"effect", effect}});
    Json own = Json::array();
    Json taints = wanted;
    for (const Json& each : at(patch.node, "/spec/taints"))
      (at(each, "/key") == kState ? own : taints).push_back(each);
    if (own == wanted) return;
    patch.body["spec"]["taints"] = taints;
    patch.changes.push_back(mark == Mark::kNone ? "remove the taint"
                                                : fmt::format("taint it {}", effect));
  }

  /// Sets or removes our cordon, and returns false if someone else has cordoned the node. Our
  /// annotation would survive another's uncordon and cordon, so the field's managers are checked
  /// too.
  static bool cordon(Patch& patch, Mark mark) {
    const bool is_cordoned = at(patch.node, "/spec/unschedulable") == true;
    const bool is_annotated = !at(patch.node, "/metadata/annotations/sdcwatch~1cordon").is_null();
    std::set<Json> managers;
    for (const Json& entry : at(patch.node, "/metadata/managedFields")) {
      if (!at(entry, "/fieldsV1/f:spec/f:unschedulable").is_null())
        managers.insert(at(entry, "/manager"));
    }
    const bool is_own = is_cordoned && is_annotated && managers == std::set{Json("sdcwatch")};
    if (mark == Mark::kEmptied && !is_cordoned) {
      patch.body["spec"]["unschedulable"] = true;
      patch.body["metadata"]["annotations"]["sdcwatch/cordon"] = "true";
      patch.changes.emplace_back("cordon it");
    } else if (mark != Mark::kEmptied && is_annotated) {
      if (is_own) patch.body["spec"]["unschedulable"] = nullptr;
      patch.body["metadata"]["annotations"]["sdcwatch/cordon"] = nullptr;
      patch.changes.emplace_back(is_own ? "uncordon it" : "remove the cordon's annotation");
    }
    return is_own || !is_cordoned;
  }

  /// Whether the pod gets a device from a device plugin, from a claim, or from NVIDIA's runtime.
  static bool may_use_gpu(const Json& pod) {
    for (const char* key : {"/spec/initContainers", "/spec/containers"}) {
      for (const Json& container : at(pod, key)) {
        const Json limits = at(container, "/resources/limits");
        for (const auto& limit : limits.items()) {
          if (limit.key().find('/') != std::string::npos) return true;  // An extended resource.
        }
        for (const Json& variable : at(container, "/env")) {
          if (at(variable, "/name") == "NVIDIA_VISIBLE_DEVICES") return true;
        }
      }
    }
    return !at(pod, "/spec/resourceClaims").empty() ||
           at(pod, "/spec/runtimeClassName") == "nvidia";
  }

  /// A few nodes are asked for their pods one by one. Beyond that, one list of the whole cluster's
  /// pods says which of the rest are worth asking.
  bool may_have_opted_in_pod(const std::string& node) {
    constexpr int kAskedSingly = 8;
    if (++nodes_asked_ <= kAskedSingly) return true;
    if (nodes_asked_ == kAskedSingly + 1) {
      const Words hosts = words_in(execute(
          {"read Kubernetes' pods",
           settings().kubectl +
               Words{
                   "get", "pods", "--all-namespaces",
                   R"(--output=jsonpath={.items[?(@.metadata.annotations.sdcwatch/evict-after-proof=="true")].spec.nodeName})"}}));
      opted_in_nodes_.emplace(hosts.begin(), hosts.end());
    }
    return !opted_in_nodes_ || opted_in_nodes_->contains(node);
  }

  /// The node's pods that have not ended, without DaemonSets' pods and static pods.
  [[nodiscard]] std::vector<Json> job_pods_on(const std::string& node) const {
    const auto is_daemon = [](const Json& owner) {
      return at(owner, "/kind") == "DaemonSet" || at(owner, "/kind") == "Node";
    };
    std::vector<Json> pods =
        get("pods", {"--all-namespaces", "--field-selector=spec.nodeName=" + node});
    std::erase_if(pods, [&](const Json& pod) {
      const Json phase = at(pod, "/status/phase");
      const Json owners = at(pod, "/metadata/ownerReferences");
      return phase == "Succeeded" || phase == "Failed" ||
             std::any_of(owners.begin(), owners.end(), is_daemon);
    });
    return pods;
  }

  std::map<std::string, Json> nodes_;
  int nodes_asked_ = 0;
  std::optional<std::set<std::string>> opted_in_nodes_;  ///< Absent unless that list was read.
};

}  // namespace

std::unique_ptr<Scheduler> make_kubernetes(const Settings& settings) {
  return std::make_unique<Kubernetes>(settings);
}

}  // namespace sdcwatch::fleet
