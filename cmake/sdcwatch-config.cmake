include(CMakeFindDependencyMacro)
find_dependency(fmt)
find_dependency(Threads)

if(NOT TARGET sdcwatch::sdcwatch)
  include(${CMAKE_CURRENT_LIST_DIR}/sdcwatch-targets.cmake)
  include(${CMAKE_CURRENT_LIST_DIR}/sdcwatch-cuda-standard.cmake)
  sdcwatch_cuda_standard(sdcwatch::sdcwatch 1)
endif()
