# The cuBLAS shim. It takes cuBLAS's headers from the CUDA compiler's toolkit, and links nothing but libc.

include_guard(GLOBAL)
find_path(CUBLAS_INCLUDE_DIR cublasLt.h HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
if(NOT CUBLAS_INCLUDE_DIR)
  message(WARNING "sdcwatch: the CUDA toolkit has no cuBLAS, so Transformer Engine's GEMMs will not be verified")
  return()
endif()

add_library(sdcwatch_gemm SHARED ${PROJECT_SOURCE_DIR}/bindings/preload/gemm_shim.cpp)
sdcwatch_own_target(sdcwatch_gemm)
set_target_properties(sdcwatch_gemm PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(sdcwatch_gemm SYSTEM PRIVATE ${CUBLAS_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(sdcwatch_gemm PRIVATE -fno-exceptions)
target_link_options(sdcwatch_gemm PRIVATE LINKER:--as-needed)
