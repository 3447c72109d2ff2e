sdcwatch_part(sdcwatch_health OBJECT
  report.cpp commands/bootstrap.cpp commands/doctor.cpp commands/fabric.cpp commands/commands.cpp
  commands/watch.cpp sources/nvml.cpp)
include(${PROJECT_SOURCE_DIR}/cmake/Nvml.cmake)
sdcwatch_use_nvml_header(sdcwatch_health)

if(SDCWATCH_CUDA)
  sdcwatch_executable(sdcwatch_probe probe/main.cu)
  set_target_properties(sdcwatch_probe PROPERTIES OUTPUT_NAME sdcwatch-probe INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_libraries(sdcwatch_probe PRIVATE sdcwatch_nccl CUDA::cublas)
  target_include_directories(sdcwatch_probe PRIVATE ${PROJECT_SOURCE_DIR}/tools)
  sdcwatch_embed_fmt(sdcwatch_probe)
endif()
