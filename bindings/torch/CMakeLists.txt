# The wheel. All that it holds is built without torch, but for the bindings under prebuilt/. Those
# are made by _sdcwatch_binding.py, which makes any other on first use, from the sources under src/.

set(script ${PROJECT_SOURCE_DIR}/bindings/python/_sdcwatch_binding.py)
install(DIRECTORY ../python/ DESTINATION . PATTERN __pycache__ EXCLUDE)

# The kernels, and the libraries that a binding is linked with: in this build, and in the package.
set(gpu_libraries "")
set(installed_gpu_libraries "")
if(CMAKE_CUDA_COMPILER)
  include(${PROJECT_SOURCE_DIR}/cmake/GemmShim.cmake)
  add_library(sdcwatch_gpu STATIC core/gpu.cu)
  sdcwatch_own_target(sdcwatch_gpu)
  sdcwatch_embed_fmt(sdcwatch_gpu)
  set_target_properties(sdcwatch_gpu PROPERTIES CUDA_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
  install(TARGETS sdcwatch_gpu DESTINATION sdcwatch/lib)
  if(TARGET sdcwatch_gemm)
    target_compile_definitions(sdcwatch_gpu PRIVATE SDCWATCH_WITH_GEMM_SHIM)
    target_include_directories(sdcwatch_gpu SYSTEM PRIVATE ${CUBLAS_INCLUDE_DIR})
    install(TARGETS sdcwatch_gemm DESTINATION sdcwatch/lib)
  endif()
  if(SDCWATCH_SHARED_CUDART)
    # cudasim takes the shared runtime's place, and interprets PTX for sm_90 or older.
    get_target_property(runtime CUDA::cudart IMPORTED_LOCATION)
    set(installed_runtime ${runtime})
    if(NOT "90" IN_LIST CMAKE_CUDA_ARCHITECTURES)
      target_compile_options(sdcwatch_gpu PRIVATE "--generate-code=arch=compute_90,code=compute_90")
    endif()
  else()
    # A static runtime, so that one build loads whichever CUDA torch has, and with or without a driver.
    get_target_property(runtime CUDA::cudart_static IMPORTED_LOCATION)
    file(REAL_PATH ${runtime} runtime)
    install(FILES ${runtime} DESTINATION sdcwatch/lib RENAME libcudart_static.a)
    set(installed_runtime lib/libcudart_static.a)
  endif()
  set(gpu_libraries $<TARGET_FILE:sdcwatch_gpu> ${runtime})
  set(installed_gpu_libraries "\"lib/libsdcwatch_gpu.a\", \"${installed_runtime}\"")
endif()

# The binding's sources. It shares the program's settings, and its reader of safetensors.
sdcwatch_require(nlohmann_json)
get_target_property(json_folders nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
string(REGEX REPLACE "\\$<BUILD_INTERFACE:([^>]*)>" "\\1" json_folders "${json_folders}")
find_path(json_folder nlohmann/json.hpp PATHS ${json_folders} NO_CACHE REQUIRED)
file(COPY ${json_folder}/nlohmann DESTINATION third_party)
install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/third_party DESTINATION sdcwatch/src)
foreach(folder include kernels bindings/torch tools/common)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/${folder}/ DESTINATION sdcwatch/src/${folder}
          FILES_MATCHING REGEX "\\.(hpp|cuh|inl)$|/(module|no_gpu)\\.cpp$")
endforeach()
# A binding in the user's cache is known by the hash of what it was made from.
install(CODE "set(gpu [[${installed_gpu_libraries}]])" CODE [[
  file(GLOB_RECURSE files ${CMAKE_INSTALL_PREFIX}/sdcwatch/src/* ${CMAKE_INSTALL_PREFIX}/sdcwatch/lib/*.a)
  foreach(path ${files})
    file(SHA256 ${path} one)
    string(SHA256 all "${all}${one}")
  endforeach()
  file(WRITE ${CMAKE_INSTALL_PREFIX}/sdcwatch/src/recipe.json "{\"sources\": \"${all}\", \"gpu\": [${gpu}]}\n")
]])

if(NOT SDCWATCH_PYTHONS)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/find_python.py
                  OUTPUT_VARIABLE SDCWATCH_PYTHONS COMMAND_ERROR_IS_FATAL ANY)
endif()
foreach(python ${SDCWATCH_PYTHONS})
  set(build ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE CXX=${CMAKE_CXX_COMPILER}
            ${python} ${script} --sources ${PROJECT_SOURCE_DIR})
  execute_process(COMMAND ${build} key OUTPUT_VARIABLE key COMMAND_ERROR_IS_FATAL ANY)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${key})
  file(MAKE_DIRECTORY ${folder})
  add_custom_command(OUTPUT ${folder}/module.o DEPFILE ${folder}/module.d COMMENT "Compiling the binding ${key}"
    COMMAND ${build} compile --module ${folder}/module.o -isystem${CMAKE_CURRENT_BINARY_DIR}/third_party
            -Wall -Wextra -Wshadow $<$<BOOL:${SDCWATCH_WERROR}>:-Werror> -MMD -MF${folder}/module.d COMMAND_EXPAND_LISTS)
  add_custom_command(OUTPUT ${folder}/_C.so DEPENDS ${folder}/module.o ${gpu_libraries}
    COMMAND ${build} link --module ${folder}/module.o --out ${folder}/_C.so ${gpu_libraries})
  # Two targets, so that the binding and the kernels are compiled at the same time.
  string(MAKE_C_IDENTIFIER ${key} name)
  add_custom_target(compile_${name} DEPENDS ${folder}/module.o)
  add_custom_target(link_${name} ALL DEPENDS ${folder}/_C.so)
  add_dependencies(link_${name} compile_${name})
  install(PROGRAMS ${folder}/_C.so DESTINATION sdcwatch/prebuilt/${key})
endforeach()

# The program: once for the shell, and once where the package finds it whatever the PATH is.
if(SDCWATCH_PROGRAM)
  cmake_path(GET SDCWATCH_PROGRAM PARENT_PATH programs)
  install(PROGRAMS ${SDCWATCH_PROGRAM} DESTINATION ${SKBUILD_SCRIPTS_DIR})
  install(PROGRAMS ${SDCWATCH_PROGRAM} ${programs}/sdcwatch-probe DESTINATION sdcwatch/bin OPTIONAL)
  install(PROGRAMS ${programs}/../lib/libsdcwatch_preload.so DESTINATION sdcwatch/lib OPTIONAL)
  return()
endif()
install(TARGETS sdcwatch_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
install(TARGETS sdcwatch_cli DESTINATION sdcwatch/bin)
if(SDCWATCH_CUDA)
  # The probe takes cuBLAS and NCCL from NVIDIA's wheels, which torch brings, or else from the system.
  set(beside "$ORIGIN/../../nvidia")
  set_target_properties(sdcwatch_probe PROPERTIES INSTALL_RPATH_USE_LINK_PATH OFF
                        INSTALL_RPATH "${beside}/cu${CUDAToolkit_VERSION_MAJOR}/lib;${beside}/cublas/lib;${beside}/nccl/lib")
  install(TARGETS sdcwatch_probe DESTINATION sdcwatch/bin)
  install(TARGETS sdcwatch_preload DESTINATION sdcwatch/lib)
endif()
