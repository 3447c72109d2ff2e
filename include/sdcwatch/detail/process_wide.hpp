#pragma once

#include <dlfcn.h>

#include <sdcwatch/version.hpp>
#include <string>

namespace sdcwatch::detail {

/// The preload shim exports this. It returns the object for `key`, and calls `make` the first time.
using SharedObjectFunction = void*(const char* key, void* (*make)());

/// The process's one `T`, which is never destroyed, since hooks may run during exit. A program and
/// the shim each have their own copy of every static, so they meet through the shim.
template <class T>
T& process_wide() {
  static T& instance = *static_cast<T*>([]() -> void* {
    const auto make = []() -> void* { return new T(); };
    auto* shared =
        reinterpret_cast<SharedObjectFunction*>(dlsym(RTLD_DEFAULT, "sdcwatch_shared_object"));
    const std::string key =
        std::string(T::kSharedName) + std::string(kVersion) + std::to_string(sizeof(T));
    return shared != nullptr ? shared(key.c_str(), make) : make();
  }());
  return instance;
}

}  // namespace sdcwatch::detail
