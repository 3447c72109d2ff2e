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

# The rest serves the program, which must start in a bare training image. So each library is either
# compiled into the program, or used through its header and loaded on first use.

# Gives the target the headers in the folder that find_path stored in `variable`. If none was found,
# it takes them from `folder` of a download, and builds nothing there.
function(sdcwatch_add_headers target variable name repository tag folder)
  if(NOT ${variable})
    message(NOTICE "${name} is not installed, so ${repository} ${tag} is downloaded. To build offline, install it first.")
    FetchContent_Declare(${name} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                         GIT_SHALLOW ON SOURCE_SUBDIR none)
    FetchContent_MakeAvailable(${name})
    FetchContent_GetProperties(${name} SOURCE_DIR source)
    set(${variable} ${source}/${folder})
  endif()
  target_include_directories(${target} SYSTEM PRIVATE ${${variable}})
endfunction()

# The package's own target is a shared library, so only its headers are used.
function(sdcwatch_embed_toml target)
  find_path(SDCWATCH_TOML_INCLUDE_DIR toml++/toml.h)
  sdcwatch_add_headers(${target} SDCWATCH_TOML_INCLUDE_DIR tomlplusplus marzer/tomlplusplus v3.4.0 include)
endfunction()

# Only the single-header form will do. Debian's package splits it into a header and a shared library.
function(sdcwatch_is_whole_httplib result folder)
  file(STRINGS ${folder}/httplib.h found REGEX "^inline Server::Server|define CPPHTTPLIB_VERSION ")
  if(NOT found MATCHES "\"0\\.43\\..*Server::Server") # metrics_server.cpp overrides a part that changes between releases.
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(sdcwatch_embed_httplib target)
  find_path(SDCWATCH_HTTPLIB_INCLUDE_DIR httplib.h HINTS ${PROJECT_SOURCE_DIR}/build/httplib/include
            VALIDATOR sdcwatch_is_whole_httplib)
  sdcwatch_add_headers(${target} SDCWATCH_HTTPLIB_INCLUDE_DIR cpp-httplib yhirose/cpp-httplib v0.43.2 .)
endfunction()

function(sdcwatch_add_curl_headers target)
  find_path(SDCWATCH_CURL_INCLUDE_DIR curl/curl.h)
  sdcwatch_add_headers(${target} SDCWATCH_CURL_INCLUDE_DIR libcurl curl/curl curl-8_10_1 include)
endfunction()

# PostgreSQL's repository is large, so only the two headers are downloaded. From release 18 on, they
# include nothing that its build generates.
function(sdcwatch_add_libpq_headers target)
  find_path(SDCWATCH_LIBPQ_INCLUDE_DIR libpq-fe.h PATH_SUFFIXES postgresql pgsql)
  if(SDCWATCH_LIBPQ_INCLUDE_DIR)
    target_include_directories(${target} SYSTEM PRIVATE ${SDCWATCH_LIBPQ_INCLUDE_DIR})
    return()
  endif()
  message(NOTICE "libpq-fe.h is not installed, so that of PostgreSQL 18.0 is downloaded. To build offline, install it first.")
  foreach(path interfaces/libpq/libpq-fe.h include/postgres_ext.h)
    cmake_path(GET path STEM name)
    FetchContent_Declare(${name} URL https://raw.githubusercontent.com/postgres/postgres/REL_18_0/src/${path}
                         DOWNLOAD_NO_EXTRACT ON TLS_VERIFY ON)
    FetchContent_MakeAvailable(${name})
    target_include_directories(${target} SYSTEM PRIVATE ${${name}_SOURCE_DIR})
  endforeach()
endfunction()

macro(sdcwatch_embed_sqlite target)
  find_path(SDCWATCH_SQLITE_INCLUDE_DIR sqlite3.h)
  find_library(SDCWATCH_SQLITE_LIBRARY NAMES libsqlite3.a sqlite3)
  if(SDCWATCH_SQLITE_INCLUDE_DIR AND SDCWATCH_SQLITE_LIBRARY)
    file(STRINGS ${SDCWATCH_SQLITE_INCLUDE_DIR}/sqlite3.h sqlite_version REGEX "define SQLITE_VERSION_NUMBER")
    string(REGEX MATCH "[0-9]+" sqlite_version "${sqlite_version}")
  endif()
  if(sqlite_version GREATER_EQUAL 3035000) # For RETURNING.
    target_include_directories(${target} SYSTEM PRIVATE ${SDCWATCH_SQLITE_INCLUDE_DIR})
    target_link_libraries(${target} PRIVATE ${SDCWATCH_SQLITE_LIBRARY})
  else()
    message(NOTICE "SQLite 3.35 or later is not installed, so 3.46.1 is downloaded. To build offline, install it first.")
    enable_language(C)
    FetchContent_Declare(sqlite URL https://www.sqlite.org/2024/sqlite-amalgamation-3460100.zip
                         URL_HASH SHA256=77823cb110929c2bcb0f5d48e4833b5c59a8a6e40cdea3936b99e199dbbe5784
                         DOWNLOAD_EXTRACT_TIMESTAMP ON)
    FetchContent_MakeAvailable(sqlite)
    add_library(sdcwatch_sqlite STATIC ${sqlite_SOURCE_DIR}/sqlite3.c)
    target_include_directories(sdcwatch_sqlite SYSTEM PUBLIC ${sqlite_SOURCE_DIR})
    target_link_libraries(${target} PRIVATE sdcwatch_sqlite)
  endif()
endmacro()

# The report's plotting library. Only the charts need it, so a build goes on without it.
function(sdcwatch_find_dygraphs result)
  find_file(SDCWATCH_DYGRAPHS dygraph.min.js PATH_SUFFIXES share/javascript/dygraphs)
  set(${result} ${SDCWATCH_DYGRAPHS} PARENT_SCOPE)
  if(SDCWATCH_DYGRAPHS)
    return()
  endif()
  set(path ${CMAKE_CURRENT_BINARY_DIR}/dygraph.min.js)
  if(NOT EXISTS ${path})
    message(NOTICE "dygraphs is not installed, so 2.2.1 is downloaded. To build offline, install it first.")
    file(DOWNLOAD https://dygraphs.com/2.2.1/dist/dygraph.min.js ${path}.part TLS_VERIFY ON TIMEOUT 60 STATUS status)
    if(NOT status MATCHES "^0;")
      message(WARNING "dygraphs could not be downloaded, so reports will have no charts. "
                      "Install it, or name dygraph.min.js in SDCWATCH_DYGRAPHS.")
      set(${result} "" PARENT_SCOPE)
      return()
    endif()
    file(RENAME ${path}.part ${path})
  endif()
  set(${result} ${path} PARENT_SCOPE)
endfunction()
