# sdcwatch_use_nvml_header(TARGET) lets TARGET include NVIDIA's nvml.h. It links nothing: the library is
# loaded at run time.
#
# The header is the one that SDCWATCH_NVML_HEADER names, or else a suitable one from build/nvml, a CUDA
# toolkit or the system, or else a pinned download. If there is none, the build goes on, and TARGET is
# compiled with SDCWATCH_NO_NVML.

# The header is the same on every architecture.
set(SDCWATCH_NVML_URL
    https://developer.download.nvidia.com/compute/cuda/redist/cuda_nvml_dev/linux-x86_64/cuda_nvml_dev-linux-x86_64-13.2.51-archive.tar.xz
    CACHE STRING "The archive to take nvml.h from, if it is not installed")
set(SDCWATCH_NVML_SHA256 aa6f169825e5f5abe4ef69379a01a12fe85208c7f206eb2a1677a1bcaef00059
    CACHE STRING "The checksum of that archive")

# The first name is the newest that the program uses, from CUDA 12.8. The others are deprecated, so a
# future header may lack them.
function(sdcwatch_is_suitable_nvml_header result path)
  file(READ ${path} text)
  foreach(name NVML_FI_DEV_GET_GPU_RECOVERY_ACTION nvmlGpuFabricInfo_v2_t
               "nvmlDeviceGetTemperature(" "nvmlDeviceGetCurrentClocksThrottleReasons(")
    string(FIND "${text}" "${name}" position)
    if(position EQUAL -1)
      set(${result} FALSE PARENT_SCOPE)
    endif()
  endforeach()
endfunction()

# Sets `result` to the header's path, or to nothing. FetchContent would end the build on a failure.
function(sdcwatch_download_nvml_header result folder)
  if(NOT EXISTS ${folder}/download)
    message(NOTICE "nvml.h of CUDA 12.8 or later is not installed, so it is downloaded. To build offline, install it first.")
    file(DOWNLOAD ${SDCWATCH_NVML_URL} ${folder}/archive TLS_VERIFY ON TIMEOUT 60 STATUS status)
    if(status MATCHES "^0;")
      file(SHA256 ${folder}/archive checksum)
      if(checksum STREQUAL SDCWATCH_NVML_SHA256)
        file(ARCHIVE_EXTRACT INPUT ${folder}/archive DESTINATION ${folder}/download)
      else()
        set(status "its checksum is wrong")
      endif()
    endif()
  endif()
  file(GLOB_RECURSE header ${folder}/download/nvml.h)
  if(NOT header)
    list(POP_BACK status cause)
    message(WARNING "nvml.h could not be downloaded (${cause}), so `sdcwatch health` will skip the checks "
                    "that need NVML. Install it, or name it in SDCWATCH_NVML_HEADER.")
  endif()
  set(${result} "${header}" PARENT_SCOPE)
endfunction()

function(sdcwatch_use_nvml_header target)
  file(GLOB local ${PROJECT_SOURCE_DIR}/build/nvml/targets/*)
  find_file(SDCWATCH_NVML_HEADER nvml.h VALIDATOR sdcwatch_is_suitable_nvml_header
            HINTS ${local} ${CUDAToolkit_INCLUDE_DIRS} ENV CUDA_HOME ENV CUDA_PATH
            PATHS /usr/local/cuda PATH_SUFFIXES include)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/nvml)
  set(header ${SDCWATCH_NVML_HEADER})
  if(NOT header)
    sdcwatch_download_nvml_header(header ${folder})
  endif()
  if(header)
    # A copy, so that the header's neighbours do not shadow the other dependencies' headers.
    configure_file(${header} ${folder}/include/nvml.h COPYONLY)
    target_include_directories(${target} SYSTEM PRIVATE ${folder}/include)
  else()
    target_compile_definitions(${target} PRIVATE SDCWATCH_NO_NVML)
  endif()
endfunction()
