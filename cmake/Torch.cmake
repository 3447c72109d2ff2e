# Finds Python and the installed torch, and makes torch's fmt the build's only one. It leaves out
# find_package(Torch), which needs a whole CUDA toolkit as soon as torch is a CUDA build.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/bindings/build_backend/find_torch.py
                OUTPUT_VARIABLE torch_json COMMAND_ERROR_IS_FATAL ANY)
foreach(key VERSION CUDA_VERSION INCLUDE_DIRS LIBRARY_DIRS DEFINITIONS)
  string(JSON TORCH_${key} GET "${torch_json}" ${key})
endforeach()
string(REGEX MATCH "^[0-9]+\\.[0-9]+" torch_release ${TORCH_VERSION})
if(torch_release VERSION_LESS 2.11)
  message(FATAL_ERROR "sdcwatch needs torch 2.11 or later, but ${TORCH_VERSION} is installed")
endif()
message(STATUS "Building against torch ${TORCH_VERSION}")

find_path(torch_fmt fmt/format.h PATHS ${TORCH_INCLUDE_DIRS} NO_DEFAULT_PATH NO_CACHE REQUIRED)
add_library(fmt::fmt INTERFACE IMPORTED)
target_include_directories(fmt::fmt INTERFACE ${torch_fmt})
