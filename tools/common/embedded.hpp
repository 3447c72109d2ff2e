#pragma once

// The files that are compiled into the program.

#include <map>
#include <string_view>

namespace sdcwatch::cli {

/// The contents of the runbooks, of the report's scripts and styles, and of the courier, by file
/// name. The build generates the definition.
const std::map<std::string_view, std::string_view>& embedded_files();

}  // namespace sdcwatch::cli
