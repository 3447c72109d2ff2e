// Stands in for two habits of the real NCCL that cudasim's lacks.

#include <dlfcn.h>
#include <nccl.h>

/// Its queries poll the communicator through the public name, and so through the shim.
extern "C" ncclResult_t pncclCommCuDevice(ncclComm_t comm, int* device) {
  ncclResult_t state = ncclSuccess;
  reinterpret_cast<decltype(&ncclCommGetAsyncError)>(dlsym(RTLD_DEFAULT, "ncclCommGetAsyncError"))(
      comm, &state);
  return reinterpret_cast<decltype(&pncclCommCuDevice)>(dlsym(RTLD_NEXT, "pncclCommCuDevice"))(
      comm, device);
}

/// It may be linked into a library of any name. The result is one that the shim never gives.
extern "C" ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* /*info*/) { return ncclRemoteError; }
