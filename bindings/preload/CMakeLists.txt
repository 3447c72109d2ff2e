# It takes NCCL's header, but not its library: see real_nccl.hpp.
add_library(sdcwatch_preload SHARED preload.cu)
sdcwatch_own_target(sdcwatch_preload)
sdcwatch_embed_fmt(sdcwatch_preload)
target_include_directories(sdcwatch_preload SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
set_target_properties(sdcwatch_preload PROPERTIES CUDA_VISIBILITY_PRESET hidden LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(sdcwatch_preload PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

include(${PROJECT_SOURCE_DIR}/cmake/GemmShim.cmake)
