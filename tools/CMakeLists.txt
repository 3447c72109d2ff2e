sdcwatch_require(CLI11)
sdcwatch_require(nlohmann_json)

include(${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)
sdcwatch_find_dygraphs(dygraphs)
file(GLOB pages CONFIGURE_DEPENDS report/page/* store/courier/*.py ${PROJECT_SOURCE_DIR}/docs/runbooks/*.md)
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
  target_compile_options(${target} PRIVATE ${sdcwatch_part_level})
  target_link_libraries(sdcwatch_cli PRIVATE ${target})
endfunction()

# The judge, and the other loops over every record of a job, at the build type's level.
sdcwatch_part(sdcwatch_judging OBJECT job/judging.cpp job/dump_command.cpp report/series.cpp)

# The other parts parse options, build JSON and wait for I/O. Above -O1 they would only compile more slowly.
if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-O[23]")
  set(sdcwatch_part_level $<$<CONFIG:Release>:-O1>)
endif()

file(GLOB common RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS common/*.cpp)
list(REMOVE_ITEM common common/metrics_server.cpp)
sdcwatch_part(sdcwatch_commands OBJECT ${common}
  cli/main.cpp cli/completion.cpp cli/fleet_options.cpp cli/health_options.cpp cli/job_options.cpp
  cli/on_call_options.cpp cli/replay_options.cpp
  job/analyze_command.cpp job/checkpoint_command.cpp job/control_command.cpp job/render.cpp job/resume_plan.cpp
  job/store_command.cpp job/unwatched_command.cpp
  job/replay/diagnose_command.cpp job/replay/files.cpp job/replay/replay_command.cpp job/replay/results.cpp
  job/replay/runner.cpp
  report/fleet.cpp report/job.cpp report/report_command.cpp runbooks/runbook_command.cpp runbooks/runbooks.cpp)
target_link_libraries(sdcwatch_commands PRIVATE CLI11::CLI11)

sdcwatch_part(sdcwatch_run OBJECT
  job/run/admission.cpp job/run/agent.cpp job/run/gpus.cpp job/run/placement.cpp job/run/preflight.cpp
  job/run/run_command.cpp job/run/slurm.cpp job/run/supervisor.cpp
  job/status/job_status.cpp job/status/status_command.cpp job/status/views.cpp store/evidence.cpp)

# A part of its own, so that cpp-httplib is not compiled again with each change to the others.
sdcwatch_part(sdcwatch_metrics_server OBJECT common/metrics_server.cpp)
sdcwatch_embed_httplib(sdcwatch_metrics_server)

add_subdirectory(site)
add_subdirectory(site/health)
