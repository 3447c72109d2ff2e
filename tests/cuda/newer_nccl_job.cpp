// A job on two GPUs that uses only NCCL's newer calls. With an argument, it also calls
// ncclPutSignal.

#include "newer_nccl.hpp"

int main(int argc, char** /*argv*/) {
  constexpr size_t kCount = 1024;
  const int config = 0;
  ncclComm_t comms[2] = {};
  void* buffers[2] = {};
  int errors = ncclCommInitAll(comms, 2, nullptr);
  for (int gpu = 0; gpu < 2; ++gpu) {
    errors |= cudaSetDevice(gpu);
    errors |= cudaMalloc(&buffers[gpu], kCount * sizeof(float));
    errors |= cudaMemset(buffers[gpu], 0x3c + gpu, kCount * sizeof(float));
  }
  for (int step = 0; step < 4; ++step) {
    errors |= ncclGroupStart();
    for (int gpu = 0; gpu < 2; ++gpu)
      errors |= all_reduce_config(buffers[gpu], buffers[gpu], kCount, ncclFloat, ncclAvg,
                                  comms[gpu], nullptr, &config);
    errors |= ncclGroupEnd();
    if (argc > 1)
      errors |=
          put_signal(buffers[0], kCount, ncclFloat, 1, nullptr, 0, 0, 0, 7, comms[0], nullptr);
  }
#ifdef WITH_UNKNOWN_CALL
  errors |= shuffle();
#endif
  for (int gpu = 0; gpu < 2; ++gpu) {
    errors |= cudaSetDevice(gpu);
    errors |= cudaDeviceSynchronize();
  }
  return errors;
}
