sdcwatch_require(CLI11)
sdcwatch_require(nlohmann_json)

# The program is compiled in a few large parts. Optimising takes most of the time, so each part gets
# only as much as it needs. An empty level leaves it to the build type.
function(sdcwatch_part target type level)
  sdcwatch_unity_source(${target} ${ARGN})
  add_library(${target} ${type} ${unity_source})
  sdcwatch_own_target(${target})
  sdcwatch_embed_fmt(${target})
  target_link_libraries(${target} PUBLIC nlohmann_json::nlohmann_json)
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:${level}>)
endfunction()

# The tests and the benchmarks link this one too.
sdcwatch_part(sdcwatch_ledger STATIC -O1
  fleet/policy/policy.cpp fleet/ledger/health.cpp fleet/ledger/incidents.cpp fleet/ledger/ledger.cpp
  fleet/ledger/postgres.cpp fleet/ledger/repairs.cpp fleet/ledger/reports.cpp fleet/ledger/sqlite.cpp)
target_include_directories(sdcwatch_ledger INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
sdcwatch_embed_sqlite(sdcwatch_ledger)

sdcwatch_part(sdcwatch_judging OBJECT ""
  cli/analyze.cpp cli/diagnose.cpp cli/dump.cpp fleet/intake/intake.cpp job/advice.cpp report/job.cpp
  report/series.cpp)
sdcwatch_part(sdcwatch_fleet OBJECT -Og
  cli/fleet.cpp fleet/dispatch/dispatch.cpp fleet/dispatch/hook.cpp fleet/dispatch/kubernetes.cpp
  fleet/dispatch/slurm.cpp fleet/service/endpoint.cpp fleet/service/service.cpp fleet/settings.cpp
  fleet/views/evidence.cpp fleet/views/explain.cpp fleet/views/plan.cpp fleet/views/status.cpp
  fleet/work/acceptance.cpp fleet/work/tasks.cpp)
sdcwatch_embed_toml(sdcwatch_fleet)
sdcwatch_part(sdcwatch_on_call OBJECT -O0
  cli/checkpoint.cpp cli/cost.cpp cli/incidents.cpp cli/report.cpp cli/runbook.cpp cli/site.cpp cost/month.cpp
  fleet/incidents/dossier.cpp fleet/incidents/review.cpp fleet/incidents/ticket.cpp fleet/inventory/inventory.cpp
  fleet/remedies/drill.cpp fleet/remedies/remedies.cpp report/fleet.cpp runbooks/runbooks.cpp)
sdcwatch_part(sdcwatch_health OBJECT -O0
  health/report.cpp health/layers/bootstrap.cpp health/layers/doctor.cpp health/layers/fabric.cpp
  health/layers/layers.cpp health/layers/watch.cpp health/sources/nvml.cpp)
sdcwatch_part(sdcwatch_commands OBJECT -O0
  cli/main.cpp cli/completion.cpp cli/control.cpp cli/fleet_options.cpp cli/health_options.cpp
  cli/on_call_options.cpp cli/replay.cpp cli/replay_options.cpp cli/run.cpp cli/unwatched.cpp
  common/process.cpp common/terminal.cpp job/render.cpp replay/files.cpp replay/results.cpp replay/runner.cpp)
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
  sdcwatch_executable(sdcwatch_probe health/probe/main.cu)
  set_target_properties(sdcwatch_probe PROPERTIES OUTPUT_NAME sdcwatch-probe INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_libraries(sdcwatch_probe PRIVATE sdcwatch_nccl CUDA::cublas)
  sdcwatch_embed_fmt(sdcwatch_probe)
endif()
