sdcwatch_require(CLI11)
sdcwatch_require(nlohmann_json)

sdcwatch_unity_executable(sdcwatch_cli cli/main.cpp cli/analyze.cpp cli/control.cpp cli/dump.cpp
                          cli/render.cpp cli/run.cpp cli/unwatched.cpp)
set_target_properties(sdcwatch_cli PROPERTIES OUTPUT_NAME sdcwatch)
target_link_libraries(sdcwatch_cli PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
sdcwatch_embed_fmt(sdcwatch_cli)
