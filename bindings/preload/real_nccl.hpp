#pragma once

// Finds NCCL's real functions at run time. Include this before the wrappers.
//
// The shim links no NCCL, because LD_PRELOAD also loads it into shells and launchers, and because a
// job may bring its own NCCL.

#include <dlfcn.h>
#include <link.h>
#include <nccl.h>

#include <atomic>
#include <cstdio>
#include <string>
#include <vector>

namespace sdcwatch::preload {

/// The address of `name` in whichever loaded library has it, other than the shim, or null.
inline void* find_in_nccl(const char* name) noexcept {
  if (void* found = dlsym(RTLD_NEXT, name)) return found;
  // A library that was opened with RTLD_LOCAL, as Python does, is outside the global scope. NCCL
  // may have any file name, or be linked into another library, so every loaded library is searched.
  std::vector<std::string> libraries;
  const auto collect = [](dl_phdr_info* library, std::size_t /*size*/, void* list) {
    static_cast<std::vector<std::string>*>(list)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(collect, &libraries);
  Dl_info shim{};
  dladdr(reinterpret_cast<void*>(find_in_nccl), &shim);
  for (const std::string& path : libraries) {
    void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) continue;
    void* found = dlsym(library, name);
    Dl_info owner{};
    if (found != nullptr && dladdr(found, &owner) != 0 && owner.dli_fbase != shim.dli_fbase)
      return found;
    dlclose(library);
  }
  return nullptr;
}

/// True while this thread is inside NCCL, which may call its own public functions.
inline thread_local bool inside_nccl = false;

/// Calls one of NCCL's functions, which it looks up at first use, with `inside_nccl` set.
template <class Function>
class RealFunction;

template <class... Arguments>
class RealFunction<ncclResult_t(Arguments...)> {
 public:
  constexpr explicit RealFunction(const char* name) noexcept : name_(name) {}

  ncclResult_t operator()(Arguments... arguments) noexcept {
    if (address_ == nullptr) address_ = find_in_nccl(name_);
    if (address_ == nullptr) {
      std::fprintf(stderr, "sdcwatch: %s was called, but this process's NCCL lacks it\n", name_);
      return ncclInvalidUsage;
    }
    const bool nested = inside_nccl;
    inside_nccl = true;
    const ncclResult_t result =
        reinterpret_cast<ncclResult_t (*)(Arguments...)>(address_.load())(arguments...);
    inside_nccl = nested;
    return result;
  }

 private:
  const char* name_;
  std::atomic<void*> address_ = nullptr;
};

}  // namespace sdcwatch::preload

#define SDCWATCH_DETAIL_NCCL(name)                                          \
  ([]() -> auto& {                                                          \
    static ::sdcwatch::preload::RealFunction<decltype(::name)> real(#name); \
    return real;                                                            \
  }())
