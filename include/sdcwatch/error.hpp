#pragma once

#include <stdexcept>

namespace sdcwatch {

/// The base of all that sdcwatch throws. Set-up throws; hooks and destructors never do.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument or an environment variable has a value that cannot be used.
class ConfigError : public Error {
 public:
  using Error::Error;
};

/// Evidence cannot be read at all. Damage that costs only a part of it is a gap, not an error.
class EvidenceError : public Error {
 public:
  using Error::Error;
};

}  // namespace sdcwatch
