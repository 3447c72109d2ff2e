// Asks the CUDA driver, since only it knows what each entry of CUDA_VISIBLE_DEVICES stands for.

#include "gpus.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/wait.h>

#include <csignal>
#include <sdcwatch/monitor/detail/settings/environment.hpp>

#include "common/process.hpp"
#include "common/text.hpp"

namespace sdcwatch::cli {
namespace {

/// Calls a function of the driver's API, and returns whether it has succeeded.
template <class... Arguments>
bool call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* function = driver != nullptr ? dlsym(driver, name) : nullptr;
  return function != nullptr &&
         reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
}

/// Prints each GPU's UUID and PCI address. No context is made.
void list_gpus(int out) {
  int count = 0;
  if (!call_driver("cuInit", 0U) || !call_driver("cuDeviceGetCount", &count)) return;
  for (int index = 0; index < count; ++index) {
    int device = 0;
    unsigned char uuid[16] = {};
    char address[32] = "-";
    if (!call_driver("cuDeviceGet", &device, index) ||
        !call_driver("cuDeviceGetUuid_v2", &uuid[0], device))
      return;
    call_driver("cuDeviceGetPCIBusId", &address[0], int{sizeof(address)}, device);
    dprintf(out, "GPU");
    for (int i = 0; i < 16; ++i)
      dprintf(out, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x", uuid[i]);
    dprintf(out, " %s\n", address);
  }
}

/// A process that has loaded the driver cannot fork the job, and a faulty GPU may hang it.
std::string listing_from_child() {
  constexpr unsigned kMostSeconds = 120;
  int ends[2] = {-1, -1};
  const pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork_tied_to_parent() : -1;
  if (child == 0) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    alarm(kMostSeconds);
    list_gpus(ends[1]);
    _exit(0);
  }
  close(ends[1]);
  std::string text;
  char bytes[1024];
  for (ssize_t got = 0; (got = read(ends[0], bytes, sizeof(bytes))) > 0;)
    text.append(bytes, static_cast<std::size_t>(got));
  close(ends[0]);
  if (child > 0) waitpid(child, nullptr, 0);
  return text;
}

}  // namespace

std::vector<VisibleGpu> visible_gpus() {
  std::vector<VisibleGpu> gpus;
  const std::string chosen = detail::environment("CUDA_VISIBLE_DEVICES");
  for (const std::string_view entry : split(chosen, ",")) gpus.push_back({std::string(entry)});
  const std::string listing = listing_from_child();
  const StringViews fields = split(listing, " \n");
  for (std::size_t i = 0; 2 * i + 1 < fields.size(); ++i) {
    if (i == gpus.size()) gpus.push_back({std::to_string(i)});
    gpus[i].uuid = fields[2 * i];
    gpus[i].pci_address = fields[2 * i + 1];
  }
  return gpus;
}

}  // namespace sdcwatch::cli
