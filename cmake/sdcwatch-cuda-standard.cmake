# Asks for C++20 in the CUDA sources that use a target. CMake knows nvcc's flag only from 3.25.2 on,
# and it is the user's CMake that counts, so the installed package runs this too.
# `condition` is the head of a generator expression.
function(sdcwatch_cuda_standard target condition)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    set_property(TARGET ${target} APPEND PROPERTY INTERFACE_COMPILE_OPTIONS
                 $<${condition}:$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>>)
  else()
    set_property(TARGET ${target} APPEND PROPERTY INTERFACE_COMPILE_FEATURES $<${condition}:cuda_std_20>)
  endif()
endfunction()
