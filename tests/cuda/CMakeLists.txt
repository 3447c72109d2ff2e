if(NOT SDCWATCH_CUDA)
  sdcwatch_skip(cuda "built without CUDA")
  return()
endif()

sdcwatch_unity_executable(cuda_tests scan_test.cu scan_list_test.cu monitor_test.cu divergence_test.cu torch_test.cu
                          passes_test.cu verify_test.cu graph_test.cu)
target_link_libraries(cuda_tests PRIVATE test_support catch_main sdcwatch_nccl)
add_library(older_cublas_lt SHARED older_cublas_lt.cpp)
sdcwatch_own_target(older_cublas_lt)
target_link_libraries(older_cublas_lt PRIVATE -Wl,--no-as-needed CUDA::cublasLt ${CMAKE_DL_LIBS})
# The shim must come before cuBLAS.
target_link_libraries(cuda_tests PRIVATE sdcwatch_gemm older_cublas_lt CUDA::cublas CUDA::cublasLt)
target_compile_definitions(cuda_tests PRIVATE SDCWATCH_WITH_GEMM_SHIM)
# The kernels must not depend on the flags of the program that includes them.
target_compile_options(cuda_tests PRIVATE --use_fast_math)

add_library(all_kernels STATIC kernels.cu)
sdcwatch_own_target(all_kernels)
set_target_properties(all_kernels PROPERTIES CUDA_ARCHITECTURES "80;90;100")

# One job three times: unaware of sdcwatch, with the wrappers, and with a monitor but NCCL's own calls.
sdcwatch_executable(nccl_job_plain nccl_job.cpp)
target_link_libraries(nccl_job_plain PRIVATE sdcwatch_nccl CUDA::cudart)
foreach(job nccl_job_wrapped nccl_job_monitored)
  sdcwatch_executable(${job} nccl_job.cu)
  target_link_libraries(${job} PRIVATE sdcwatch_nccl)
  target_compile_options(${job} PRIVATE -O0)
endforeach()
target_compile_definitions(nccl_job_wrapped PRIVATE WITH_WRAPPERS)

add_library(reentrant_nccl MODULE reentrant_nccl.cpp)
sdcwatch_own_target(reentrant_nccl)
target_include_directories(reentrant_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})

add_library(newer_nccl SHARED newer_nccl.cpp)
sdcwatch_own_target(newer_nccl)
target_link_libraries(newer_nccl PUBLIC sdcwatch_nccl CUDA::cudart)
foreach(job nccl_job_newer nccl_job_unknown)
  sdcwatch_executable(${job} newer_nccl_job.cpp)
  target_link_libraries(${job} PRIVATE newer_nccl)
endforeach()
target_compile_definitions(nccl_job_unknown PRIVATE WITH_UNKNOWN_CALL)

# Tests run on real GPUs if there are enough, and else on the CPU through cudasim.
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE gpu_list ERROR_QUIET)
string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" gpus "${gpu_list}")
if(CMAKE_CUDA_ARCHITECTURES STREQUAL "90")
  list(FILTER gpus EXCLUDE REGEX "^[0-8]\\.")
endif()
list(LENGTH gpus gpu_count)
set(SDCWATCH_CUDASIM ${PROJECT_SOURCE_DIR}/../shared/cudasim/run CACHE FILEPATH "The launcher of cudasim")

function(add_cuda_test tag gpus_needed)
  if(gpu_count GREATER_EQUAL gpus_needed)
    add_test(NAME cuda_${tag} COMMAND cuda_tests "[${tag}]")
  elseif(EXISTS ${SDCWATCH_CUDASIM})
    add_test(NAME cuda_${tag}_simulated COMMAND ${SDCWATCH_CUDASIM} --delay-us 200 $<TARGET_FILE:cuda_tests> "[${tag}]")
  else()
    sdcwatch_skip(cuda_${tag} "needs ${gpus_needed} GPU or cudasim")
  endif()
endfunction()

add_cuda_test(scan 1)
add_cuda_test(large 1)
add_cuda_test(ring 1)
add_cuda_test(monitor 1)
add_cuda_test(torch 1)
add_cuda_test(verify 1)
add_cuda_test(graph 1)
add_cuda_test(reset 1)
add_cuda_test(nccl 3)

if(EXISTS ${SDCWATCH_CUDASIM})
  add_test(NAME cuda_faulty_gemm_simulated
           COMMAND ${SDCWATCH_CUDASIM} --fault op=gemm,bit=0,rate=0.00004 $<TARGET_FILE:cuda_tests> "[faulty_gemm]")
  set_tests_properties(cuda_faulty_gemm_simulated PROPERTIES COST 100)  # The longest starts first.
else()
  sdcwatch_skip(cuda_faulty_gemm "needs cudasim")
endif()
