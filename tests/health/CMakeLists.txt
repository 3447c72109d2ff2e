sdcwatch_require(nlohmann_json)

function(health_test_target target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tools)
  target_link_libraries(${target} PRIVATE nlohmann_json::nlohmann_json)
  target_compile_options(${target} PRIVATE -O0)
endfunction()

sdcwatch_unity_executable(health_tests dcgm_test.cpp kernel_log_test.cpp bmc_test.cpp nccl_tests_test.cpp
                           trends_test.cpp isolation_test.cpp no_nvml_test.cpp)
health_test_target(health_tests)
target_link_libraries(health_tests PRIVATE catch_main)
target_sources(health_tests PRIVATE ${PROJECT_SOURCE_DIR}/tools/common/process.cpp)
add_test(NAME health COMMAND health_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/tests/data/health)
