sdcwatch_require(CLI11)
sdcwatch_require(nlohmann_json)

include(${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)
sdcwatch_find_dygraphs(dygraphs)
file(GLOB pages CONFIGURE_DEPENDS report/page/* ${PROJECT_SOURCE_DIR}/docs/runbooks/*.md)
sdcwatch_embed_files(${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp ${pages} ${dygraphs})

add_executable(sdcwatch_cli ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
target_compile_features(sdcwatch_cli PRIVATE cxx_std_20)
set_target_properties(sdcwatch_cli PROPERTIES OUTPUT_NAME sdcwatch)
sdcwatch_embed_fmt(sdcwatch_cli)

# sdcwatch_part(TARGET OBJECT|STATIC SOURCE...) compiles the sources as one unit, and links the result
# into the program. Each unit instantiates the library's templates anew, so keep the parts few and large.
function(sdcwatch_part target type)
  sdcwatch_unity_source(${target} ${ARGN})
  add_library(${target} ${type} ${unity_source})
  sdcwatch_own_target(${target})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/tools)
  sdcwatch_embed_fmt(${target})
  target_link_libraries(${target} PUBLIC nlohmann_json::nlohmann_json)
  target_link_libraries(sdcwatch_cli PRIVATE ${target})
endfunction()

sdcwatch_part(sdcwatch_judging OBJECT
  job/analyze_command.cpp job/replay/diagnose_command.cpp job/dump_command.cpp job/resume_plan.cpp report/job.cpp
  report/series.cpp)
file(GLOB common RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS common/*.cpp)
sdcwatch_part(sdcwatch_commands OBJECT
  cli/main.cpp cli/completion.cpp job/control_command.cpp cli/fleet_options.cpp cli/health_options.cpp
  cli/on_call_options.cpp job/replay/replay_command.cpp cli/replay_options.cpp job/run_command.cpp job/unwatched_command.cpp
  ${common} job/render.cpp job/replay/files.cpp job/replay/results.cpp job/replay/runner.cpp)
target_link_libraries(sdcwatch_commands PRIVATE CLI11::CLI11)
sdcwatch_part(sdcwatch_reports OBJECT
  job/checkpoint_command.cpp report/report_command.cpp report/fleet.cpp runbooks/runbook_command.cpp runbooks/runbooks.cpp)

add_subdirectory(site)
add_subdirectory(site/health)
