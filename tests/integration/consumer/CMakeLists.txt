cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(CHECKOUT)
  add_subdirectory(${CHECKOUT} sdcwatch)
else()
  find_package(sdcwatch 0.1 REQUIRED)
endif()

# readme.cpp is the README's example.
add_executable(readme readme.cpp)
target_link_libraries(readme PRIVATE sdcwatch::sdcwatch)

if(WITH_CUDA)
  enable_language(CUDA)
  add_executable(on_gpu on_gpu.cu)
  target_link_libraries(on_gpu PRIVATE sdcwatch::sdcwatch)
endif()
