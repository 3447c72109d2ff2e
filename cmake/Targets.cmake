# Settings for the project's own targets. None of them reaches users of sdcwatch::sdcwatch.

option(SDCWATCH_WERROR "Treat warnings in the project's own targets as errors" OFF)

function(sdcwatch_own_target target)
  target_link_libraries(${target} PRIVATE sdcwatch::sdcwatch)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
  if(SDCWATCH_WERROR)
    set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ON)
  endif()
endfunction()

function(sdcwatch_executable target)
  add_executable(${target} ${ARGN})
  sdcwatch_own_target(${target})
endfunction()

# For what must start in a bare training image, where no libfmt is installed.
function(sdcwatch_embed_fmt target)
  target_compile_definitions(${target} PRIVATE FMT_HEADER_ONLY=1)
  target_link_options(${target} PRIVATE LINKER:--as-needed)
endfunction()
