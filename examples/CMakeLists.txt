# The licence is real English text, and every checkout has it.
set(text EXAMPLE_TEXT="${PROJECT_SOURCE_DIR}/LICENSE")

sdcwatch_executable(train_cpu cpu/train.cpp)
target_compile_definitions(train_cpu PRIVATE ${text})

if(SDCWATCH_CUDA)
  sdcwatch_executable(train_cuda cuda/train.cu)
  target_compile_definitions(train_cuda PRIVATE ${text})
  target_compile_options(train_cuda PRIVATE --extended-lambda)
  target_link_libraries(train_cuda PRIVATE sdcwatch_nccl)
endif()
