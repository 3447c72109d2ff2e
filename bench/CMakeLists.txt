# They are built only on request, as the target `benchmarks`.
add_custom_target(benchmarks)
function(sdcwatch_benchmark name source)
  sdcwatch_executable(bench_${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(bench_${name} PRIVATE ${ARGN})
  add_dependencies(benchmarks bench_${name})
endfunction()

foreach(name cpu_scan sketch ring judge false_alarms rollback)
  sdcwatch_benchmark(${name} ${name}.cpp)
endforeach()

if(TARGET sdcwatch_ledger)
  sdcwatch_benchmark(fleet_year fleet_year.cpp sdcwatch_ledger)
endif()

if(SDCWATCH_CUDA)
  sdcwatch_benchmark(hook hook.cpp sdcwatch_nccl CUDA::toolkit)
  sdcwatch_benchmark(gpu_scan gpu_scan.cu sdcwatch_nccl)
  sdcwatch_benchmark(gpu_passes gpu_passes.cu sdcwatch_nccl)
  set_target_properties(bench_gpu_scan PROPERTIES EXCLUDE_FROM_ALL OFF) # A test counts its loads.
endif()
