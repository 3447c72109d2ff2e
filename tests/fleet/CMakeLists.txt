# tests/integration runs the same program against PostgreSQL.
sdcwatch_unity_executable(fleet_tests reputation_test.cpp guards_test.cpp ledger_test.cpp health_policy_test.cpp
                          incidents_test.cpp weighing_test.cpp)
target_link_libraries(fleet_tests PRIVATE sdcwatch_ledger catch_main)
target_compile_options(fleet_tests PRIVATE -O0)
add_test(NAME fleet COMMAND fleet_tests)
