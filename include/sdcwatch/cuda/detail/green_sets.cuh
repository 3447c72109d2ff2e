#pragma once

#include <cuda.h>

#include <sdcwatch/cuda/detail/runtime.cuh>
#include <sdcwatch/kernels/sm_ids.cuh>
#include <sdcwatch/monitor/detail/drain/drop_counters.hpp>
#include <sdcwatch/verify/detail/sms/sm_sets.hpp>

namespace sdcwatch::detail {

inline constexpr unsigned kMostSms = 1024;

#if CUDA_VERSION >= 12050

/// Sets of SMs, as the driver's green contexts.
class GreenSets final : public SmSets {
 public:
  /// Sets of under 8 SMs have no room for clusters of blocks.
  GreenSets(int device, unsigned least_sms) : device_(device) {
    const DeviceGuard guard(device);
    const RelaxedCapture relaxed;
    seen_ = std::make_unique<Mapped<std::uint8_t>>(kMostSms);
    CUdevResource whole{};
    call<decltype(cuDeviceGet)>("cuDeviceGet", &handle_, device);
    call<decltype(cuDeviceGetDevResource)>("cuDeviceGetDevResource", handle_, &whole,
                                           CU_DEV_RESOURCE_TYPE_SM);
    unsigned count = whole.sm.smCount;
    sets_.resize(count + 1);
    CUdevResource rest{};
    const unsigned flags = least_sms < 8 ? CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING : 0;
    call<decltype(cuDevSmResourceSplitByCount)>("cuDevSmResourceSplitByCount", sets_.data(), &count,
                                                &whole, &rest, flags, least_sms);
    sets_.resize(count);
    if (count < 3) throw Error("the GPU has too few SMs for three sets");
    if (rest.sm.smCount != 0) sets_.push_back(rest);
  }
  GreenSets(const GreenSets&) = delete;
  GreenSets& operator=(const GreenSets&) = delete;
  ~GreenSets() override { close(); }

  [[nodiscard]] std::size_t count() const noexcept override { return sets_.size(); }

  Stream open(std::size_t index) override {
    const DeviceGuard guard(device_);
    const RelaxedCapture relaxed;
    close();
    open_ = index;
    CUdevResourceDesc description = nullptr;
    call<decltype(cuDevResourceGenerateDesc)>("cuDevResourceGenerateDesc", &description,
                                              &sets_.at(index), 1U);
    call<decltype(cuGreenCtxCreate)>("cuGreenCtxCreate", &context_, description, handle_,
                                     unsigned{CU_GREEN_CTX_DEFAULT_STREAM});
    call<decltype(cuGreenCtxStreamCreate)>("cuGreenCtxStreamCreate", &stream_, context_,
                                           unsigned{CU_STREAM_NON_BLOCKING}, 0);
    std::fill_n(seen_->on_host(), kMostSms, 0);
    std::uint8_t* seen = seen_->on_device();
    void* arguments[] = {static_cast<void*>(&seen)};
    launch_kernel("find a set's SMs", sm_ids_kernel<kMostSms>, 32UL * sets_[index].sm.smCount, 1024,
                  arguments, stream_);
    return stream_;
  }

  [[nodiscard]] std::vector<int> sms() const override {
    std::vector<int> found;
    for (int sm = 0; sm < int{kMostSms}; ++sm) {
      if (std::atomic_ref(seen_->on_host()[sm]).load() != 0) found.push_back(sm);
    }
    if (found.size() != sets_[open_].sm.smCount)
      throw Error("the driver has not kept a stream to its set of SMs");
    return found;
  }

 private:
  /// The runtime has loaded the driver, so sdcwatch need not link it.
  template <class Function, class... Arguments>
  static void call(const char* name, Arguments... arguments) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    auto* function = reinterpret_cast<Function*>(driver != nullptr ? dlsym(driver, name) : nullptr);
    if (function == nullptr) throw Error("the driver is older than CUDA 12.5");
    if (const CUresult status = function(arguments...); status != CUDA_SUCCESS)
      throw Error(fmt::format("the driver has refused {} (error {})", name, int{status}));
  }

  void close() noexcept {
    if (stream_ != nullptr) cudaStreamDestroy(std::exchange(stream_, nullptr));
    try {
      if (context_ != nullptr)
        call<decltype(cuGreenCtxDestroy)>("cuGreenCtxDestroy", std::exchange(context_, nullptr));
    } catch (const Error& error) {
      warn(error.what());
    }
  }

  int device_;
  CUdevice handle_ = 0;
  std::vector<CUdevResource> sets_;
  std::unique_ptr<Mapped<std::uint8_t>> seen_;
  std::size_t open_ = 0;
  CUgreenCtx context_ = nullptr;
  CUstream stream_ = nullptr;
};

inline std::unique_ptr<SmSets> split_gpu(int device, unsigned least_sms) {
  return std::make_unique<GreenSets>(device, least_sms);
}

#else

inline std::unique_ptr<SmSets> split_gpu(int /*device*/, unsigned /*least_sms*/) {
  throw Error("sdcwatch was built with a CUDA before 12.5");
}

#endif

}  // namespace sdcwatch::detail
