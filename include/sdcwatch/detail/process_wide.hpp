#pragma once

// Singletons that a program shares with the preload shim.

#include <dlfcn.h>

#include <sdcwatch/version.hpp>
#include <string>

namespace sdcwatch::detail {

/// The type of `sdcwatch_shared_object`, which the shim exports. It returns the object for `key`,
/// and calls `make` to create it the first time.
using SharedObjectFunction = void*(const char* key, void* (*make)());

/// The process's only `T`. It is never destroyed, since hooks may run during exit.
///
/// A program and the shim each have their own copy of every static variable. So if the shim is
/// loaded, both get the object from the shim. The key includes the version and the size, so that
/// different builds share nothing.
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
