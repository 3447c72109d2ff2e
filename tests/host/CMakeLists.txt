sdcwatch_unity_executable(host_tests scan_test.cpp digest_test.cpp sketch_test.cpp log_test.cpp monitor_test.cpp
                          replica_test.cpp conservation_test.cpp statistics_test.cpp gap_test.cpp last_clean_test.cpp
                          verify_test.cpp check_states_test.cpp faults_test.cpp replay_test.cpp narrowing_test.cpp
                          pace_test.cpp hang_test.cpp budget_test.cpp turns_test.cpp lineage_test.cpp
                          onsets_test.cpp sm_sets_test.cpp)
target_include_directories(host_tests PRIVATE ${PROJECT_SOURCE_DIR}/tools)
target_link_libraries(host_tests PRIVATE test_support catch_main)
foreach(tag scan digest sketch log monitor judge verify faults replay pace hang budget lineage)
  add_test(NAME ${tag} COMMAND host_tests "[${tag}]")
endforeach()

sdcwatch_unity_executable(thread_tests threads_test.cpp control_test.cpp)
target_link_libraries(thread_tests PRIVATE test_support catch_main)
add_test(NAME threads COMMAND thread_tests)

find_path(SIMDE_INCLUDE_DIR simde/x86/avx512.h)
if(EXISTS /proc/cpuinfo)
  file(STRINGS /proc/cpuinfo has_avx2 REGEX " avx2 " LIMIT_COUNT 1)
endif()
if(SIMDE_INCLUDE_DIR AND has_avx2)
  sdcwatch_executable(avx512_emulated_test avx512_emulated_test.cpp)
  target_include_directories(avx512_emulated_test SYSTEM PRIVATE ${SIMDE_INCLUDE_DIR})
  target_compile_options(avx512_emulated_test PRIVATE -mavx2 -mfma -mf16c -Wno-psabi)
  target_link_libraries(avx512_emulated_test PRIVATE catch_main)
  add_test(NAME avx512_emulated COMMAND avx512_emulated_test)
else()
  sdcwatch_skip(avx512_emulated "needs SIMDe and AVX2")
endif()
