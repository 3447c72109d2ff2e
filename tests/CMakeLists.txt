option(SDCWATCH_BUILD_FUZZER "Build the fuzzers; needs clang" OFF)

sdcwatch_require(Catch2)
if(TARGET Catch2::Catch2WithMain AND NOT Catch2_VERSION MATCHES "^2")
  add_library(catch_main INTERFACE)
  target_link_libraries(catch_main INTERFACE Catch2::Catch2WithMain)
else()
  add_library(catch_main STATIC support/catch2_v2_main.cpp)
  target_link_libraries(catch_main PUBLIC Catch2::Catch2)
  target_compile_definitions(catch_main PUBLIC SDCWATCH_CATCH2_V2)
  target_compile_options(catch_main PRIVATE -O0)
endif()

add_library(test_support STATIC support/evidence.cpp)
sdcwatch_own_target(test_support)

# Shows in ctest's summary as skipped, with the reason in its name.
function(sdcwatch_skip name reason)
  string(REPLACE " " "_" label "${name} (${reason})")
  add_test(NAME ${label} COMMAND sh -c "exit 77")
  set_tests_properties(${label} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

add_subdirectory(host)
add_subdirectory(cuda)
add_subdirectory(health)
if(TARGET sdcwatch_ledger)
  add_subdirectory(fleet)
endif()

if(SDCWATCH_BUILD_FUZZER)
  add_subdirectory(fuzz)
endif()

# For tests/integration.
if(SDCWATCH_BUILD_TOOLS)
  add_library(bad_disk MODULE integration/bad_disk.cpp)
  sdcwatch_own_target(bad_disk)
  sdcwatch_executable(nan_gradient integration/nan_gradient.cpp)
  sdcwatch_executable(odd_names integration/odd_names.cpp)
  sdcwatch_executable(generated_job integration/generated_job.cpp)
  sdcwatch_executable(hung_job integration/hung_job.cpp)
  foreach(target nan_gradient odd_names generated_job hung_job)
    target_compile_options(${target} PRIVATE -Og)
  endforeach()
endif()

# Each public header must compile alone, and all must link into one program. `make headers` also
# takes those for GPUs, and every compiler.
file(STRINGS surface/cpp.txt headers REGEX "^#include")
list(TRANSFORM headers REPLACE "#include <(.*)>" "\\1")
list(FILTER headers EXCLUDE REGEX "/(cuda|nccl|cublas)/")
foreach(header ${headers})
  file(CONFIGURE OUTPUT headers/${header}.cpp CONTENT "#include <${header}>\n")
  list(APPEND header_sources ${CMAKE_CURRENT_BINARY_DIR}/headers/${header}.cpp)
endforeach()
add_library(headers_alone MODULE ${header_sources})
sdcwatch_own_target(headers_alone)
target_compile_options(headers_alone PRIVATE -O0)
