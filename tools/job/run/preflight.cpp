// The checks of `sdcwatch run` before it starts a job.

#include "preflight.hpp"

#include "common/metrics_server.hpp"
#include "common/process.hpp"
#include "common/text.hpp"
#include "common/torch_settings.hpp"

namespace sdcwatch::cli {
namespace {

/// A Python without torch can only be a launcher, and so need not have sdcwatch either.
constexpr const char* kPackageCheck = R"(
import importlib.util, sys
sys.path.pop(0)
if importlib.util.find_spec("torch"):
    if not importlib.util.find_spec("_sdcwatch_binding"):
        print(sys.executable, "has torch, but not sdcwatch; install it there", file=sys.stderr)
        sys.exit(78)
    import _sdcwatch_binding
    _sdcwatch_binding.main()
)";
constexpr int kCannotLoad = 78;

/// The command that starts the Python of `program`. Empty if it is neither Python nor a script of
/// Python's, since any other program may choose a Python of its own, as in a container.
std::vector<std::string> python_of(const std::string& program) {
  const auto is_python = [](std::string_view word) {
    return std::filesystem::path(word).filename().native().starts_with("python");
  };
  if (is_python(program)) return {program};
  std::string path = program;
  const std::string folders = detail::environment("PATH");
  for (const std::string_view folder : split(folders, ":")) {
    const std::string candidate = fmt::format("{}/{}", folder, program);
    if (path.find('/') == std::string::npos && access(candidate.c_str(), X_OK) == 0)
      path = candidate;
  }
  char line[256] = {};
  if (path.find('/') != std::string::npos) std::ifstream(path).getline(line, sizeof(line));
  if (!std::string_view(line).starts_with("#!")) return {};
  const StringViews words = split(line + 2, " ");
  if (words.empty() || !is_python(words.back())) return {};
  return {words.begin(), words.end()};
}

}  // namespace

void check_before_start(const RunArguments& arguments) {
  pytorch::require_known_variables();
  pytorch::TorchConfig config;
  config.rank = 0;
  config.world_size = 1;
  pytorch::complete(config);
  if (arguments.restarts != 0 && config.on_fault != OnFault::kStop)
    throw ConfigError(
        "--restarts stops the job on a proof, so SDCWATCH_ON_FAULT must be stop or unset");
  if (!arguments.listen.empty() && !MetricsServer::is_address(arguments.listen))
    throw ConfigError("--listen takes an IP address and a port, as in 127.0.0.1:9465 or [::]:9465");

  std::vector<std::string> python = python_of(arguments.command[0]);
  if (python.empty()) return;
  python.insert(python.end(), {"-c", kPackageCheck});
  constexpr double kCompileSeconds = 3600;
  if (execute({python, {}, kCompileSeconds, true}).status == kCannotLoad)
    throw ConfigError("the job was not started, since it would not be watched");
}

}  // namespace sdcwatch::cli
