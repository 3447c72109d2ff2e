sdcwatch_require(CLI11)
sdcwatch_require(nlohmann_json)

# The program is compiled in a few large parts. Optimising takes most of the time, so each part gets
# only as much as it needs. An empty level leaves it to the build type.
function(sdcwatch_part target type level)
  sdcwatch_unity_source(${target} ${ARGN})
  add_library(${target} ${type} ${unity_source})
  sdcwatch_own_target(${target})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/tools)
  sdcwatch_embed_fmt(${target})
  target_link_libraries(${target} PUBLIC nlohmann_json::nlohmann_json)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:${level}>)
endfunction()

# The tests and the benchmarks link this one too.
sdcwatch_part(sdcwatch_ledger STATIC -O1
  site/fleet/policy/policy.cpp site/fleet/ledger/health.cpp site/fleet/ledger/incidents.cpp site/fleet/ledger/ledger.cpp
  site/fleet/ledger/postgres.cpp site/fleet/ledger/repairs.cpp site/fleet/ledger/reports.cpp site/fleet/ledger/sqlite.cpp)
sdcwatch_embed_sqlite(sdcwatch_ledger)

sdcwatch_part(sdcwatch_judging OBJECT ""
  job/analyze_command.cpp job/replay/diagnose_command.cpp job/dump_command.cpp site/fleet/ingest/ingest.cpp job/resume_plan.cpp report/job.cpp
  report/series.cpp)
sdcwatch_part(sdcwatch_fleet OBJECT -Og
  site/fleet/fleet_command.cpp site/fleet/dispatch/dispatch.cpp site/fleet/dispatch/hook.cpp site/fleet/dispatch/kubernetes.cpp
  site/fleet/dispatch/slurm.cpp site/fleet/service/endpoint.cpp site/fleet/service/service.cpp site/fleet/settings.cpp
  site/fleet/views/evidence.cpp site/fleet/views/explain.cpp site/fleet/views/plan.cpp site/fleet/views/status.cpp
  site/fleet/diagnostics/acceptance.cpp site/fleet/diagnostics/tasks.cpp)
sdcwatch_embed_toml(sdcwatch_fleet)
sdcwatch_part(sdcwatch_on_call OBJECT -O0
  job/checkpoint_command.cpp site/cost/cost_command.cpp site/incidents/incidents_command.cpp report/report_command.cpp runbooks/runbook_command.cpp site/fleet/site.cpp site/cost/month.cpp
  site/incidents/incident_view.cpp site/incidents/review.cpp site/incidents/ticket.cpp site/fleet/inventory/inventory.cpp
  site/fleet/remedies/drill.cpp site/fleet/remedies/remedies.cpp report/fleet.cpp runbooks/runbooks.cpp)
sdcwatch_part(sdcwatch_health OBJECT -O0
  site/health/report.cpp site/health/commands/bootstrap.cpp site/health/commands/doctor.cpp site/health/commands/fabric.cpp
  site/health/commands/commands.cpp site/health/commands/watch.cpp site/health/sources/nvml.cpp)
sdcwatch_part(sdcwatch_commands OBJECT -O0
  cli/main.cpp cli/completion.cpp job/control_command.cpp cli/fleet_options.cpp cli/health_options.cpp
  cli/on_call_options.cpp job/replay/replay_command.cpp cli/replay_options.cpp job/run_command.cpp job/unwatched_command.cpp
  common/process.cpp common/terminal.cpp job/render.cpp job/replay/files.cpp job/replay/results.cpp job/replay/runner.cpp)
target_link_libraries(sdcwatch_commands PRIVATE CLI11::CLI11)

include(${PROJECT_SOURCE_DIR}/cmake/Embed.cmake)
sdcwatch_find_dygraphs(dygraphs)
file(GLOB pages CONFIGURE_DEPENDS report/page/* ${PROJECT_SOURCE_DIR}/docs/runbooks/*.md)
sdcwatch_embed_files(${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp ${pages} ${dygraphs})

# Of an inline function, the linker keeps the first copy. So the optimised parts come first.
add_executable(sdcwatch_cli $<TARGET_OBJECTS:sdcwatch_judging> $<TARGET_OBJECTS:sdcwatch_fleet>
               $<TARGET_OBJECTS:sdcwatch_health> $<TARGET_OBJECTS:sdcwatch_commands>
               $<TARGET_OBJECTS:sdcwatch_on_call> ${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp)
target_compile_features(sdcwatch_cli PRIVATE cxx_std_20)
set_target_properties(sdcwatch_cli PROPERTIES OUTPUT_NAME sdcwatch)
target_link_libraries(sdcwatch_cli PRIVATE sdcwatch_ledger)
sdcwatch_embed_fmt(sdcwatch_cli)

if(SDCWATCH_CUDA)
  sdcwatch_executable(sdcwatch_probe site/health/probe/main.cu)
  set_target_properties(sdcwatch_probe PROPERTIES OUTPUT_NAME sdcwatch-probe INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_libraries(sdcwatch_probe PRIVATE sdcwatch_nccl CUDA::cublas)
  target_include_directories(sdcwatch_probe PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  sdcwatch_embed_fmt(sdcwatch_probe)
endif()
