# sdcwatch_require(NAME) takes the system's copy of a package, and else a pinned download.

include(FetchContent)

set(SDCWATCH_PIN_fmt fmtlib/fmt 11.2.0)
set(SDCWATCH_PIN_CLI11 CLIUtils/CLI11 v2.4.2)
set(SDCWATCH_PIN_nlohmann_json nlohmann/json v3.11.3)
set(SDCWATCH_PIN_Catch2 catchorg/Catch2 v3.7.1)

macro(sdcwatch_require name)
  if(NOT TARGET ${name}::${name})
    find_package(${name} QUIET CONFIG)
  endif()
  if(NOT TARGET ${name}::${name})
    list(GET SDCWATCH_PIN_${name} 0 repository)
    list(GET SDCWATCH_PIN_${name} 1 tag)
    message(NOTICE "${name} is not installed, so ${repository} ${tag} is downloaded. To build offline, install it first.")
    set(FMT_INSTALL ${SDCWATCH_INSTALL}) # The installed package needs it.
    set(CMAKE_POSITION_INDEPENDENT_CODE ON)
    FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                         GIT_SHALLOW ON SYSTEM)
    FetchContent_MakeAvailable(${name})
  endif()
endmacro()
