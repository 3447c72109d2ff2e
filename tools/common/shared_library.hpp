#pragma once

// Loads a C library on first use. The program must start in a bare training image, so it does not
// link the libraries that only some commands need.

#include <dlfcn.h>

#include <initializer_list>
#include <sdcwatch/error.hpp>
#include <string>
#include <utility>

namespace sdcwatch::cli {

/// Base of a table of a library's functions, each declared with `SDCWATCH_LIBRARY_FUNCTION`.
/// Constructing the table throws `Failure` if the library or one of the functions is missing. The
/// library stays loaded until the program ends.
template <class Failure>
class SharedLibrary {
 protected:
  /// Loads the first of `sonames` that is installed. `message` is the text of the `Failure`.
  SharedLibrary(std::initializer_list<const char*> sonames, std::string message)
      : message_(std::move(message)) {
    for (const char* soname : sonames) {
      if (handle_ == nullptr) handle_ = dlopen(soname, RTLD_NOW | RTLD_LOCAL);
    }
  }

  [[nodiscard]] void* find(const char* name) const {
    void* symbol = handle_ != nullptr ? dlsym(handle_, name) : nullptr;
    if (symbol == nullptr) throw Failure(message_);
    return symbol;
  }

 private:
  void* handle_ = nullptr;
  std::string message_;
};

}  // namespace sdcwatch::cli

/// Declares a member that points to the function `name`, with the type from the library's header.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a declarator.
#define SDCWATCH_LIBRARY_FUNCTION(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find(#name))
// NOLINTEND(bugprone-macro-parentheses)
