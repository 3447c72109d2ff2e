#include <sys/wait.h>

#include <sdcwatch/faults/faults.hpp>

#include "../../bindings/torch/core/gpu.hpp"
#include "gemms.cuh"

using namespace sdcwatch;
using namespace test;

namespace {

__global__ void update_kernel(float* weights) {
  weights[threadIdx.x] = 0.9F * weights[threadIdx.x] + 1;
}

/// amax counts the runs that have written it.
__global__ void epilogue_kernel(float* d, float* aux, float* amax, float leading, int wrong) {
  d[threadIdx.x] = wrong == 0 ? 2 : 1;
  aux[threadIdx.x] = wrong == 1 ? 2 : leading;
  if (threadIdx.x == 0) *amax += wrong == 2 ? 2 : 1;
}

/// A cuBLASLt with the outputs that cudasim's lacks.
struct MockEpilogue {
  using Attributes = std::map<int, std::string>;
  static inline int next_wrong = -1;

  static Attributes& of(cublasLtMatmulDesc_t operation) {
    return *reinterpret_cast<Attributes*>(operation);
  }

  static detail::Lt library() {
    detail::Lt lt = detail::linked_lt();
    lt.create_operation = [](cublasLtMatmulDesc_t* made, cublasComputeType_t /*compute*/,
                             cudaDataType_t /*scale*/) {
      const std::string pointer(8, '\0');
      *made = reinterpret_cast<cublasLtMatmulDesc_t>(
          new Attributes{{CUBLASLT_MATMUL_DESC_EPILOGUE, std::string(4, '\0')},
                         {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, pointer},
                         {CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, pointer},
                         {CUBLASLT_MATMUL_DESC_AMAX_D_POINTER, pointer}});
      return CUBLAS_STATUS_SUCCESS;
    };
    lt.destroy_operation = [](cublasLtMatmulDesc_t operation) {
      delete &of(operation);
      return CUBLAS_STATUS_SUCCESS;
    };
    lt.set_operation = [](cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name,
                          const void* from, std::size_t size) {
      of(operation).at(name).assign(static_cast<const char*>(from), size);
      return CUBLAS_STATUS_SUCCESS;
    };
    lt.get_operation = [](cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name,
                          void* to, std::size_t size, std::size_t* written) {
      if (!of(operation).contains(name)) return CUBLAS_STATUS_INVALID_VALUE;
      *written = of(operation)[name].size();
      if (size != 0) of(operation)[name].copy(static_cast<char*>(to), size);
      return CUBLAS_STATUS_SUCCESS;
    };
    lt.matmul = matmul;
    return lt;
  }

  static cublasStatus_t matmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                               const void* /*alpha*/, const void* /*a*/,
                               cublasLtMatrixLayout_t /*a_layout*/, const void* /*b*/,
                               cublasLtMatrixLayout_t /*b_layout*/, const void* /*beta*/,
                               const void* /*c*/, cublasLtMatrixLayout_t /*c_layout*/, void* d,
                               cublasLtMatrixLayout_t /*d_layout*/,
                               const cublasLtMatmulAlgo_t* /*algorithm*/, void* /*workspace*/,
                               std::size_t /*bytes*/, cudaStream_t stream) {
    const detail::Lt lt = library();
    epilogue_kernel<<<1, 64, 0, stream>>>(
        static_cast<float*>(d),
        lt.get<float*>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER),
        lt.get<float*>(operation, CUBLASLT_MATMUL_DESC_AMAX_D_POINTER),
        static_cast<float>(lt.get<std::int64_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD)),
        std::exchange(next_wrong, -1));
    return CUBLAS_STATUS_SUCCESS;
  }
};

}  // namespace

TEST_CASE("An array of one pointer, or an attribute of a newer cuBLASLt, is not run again",
          "[verify]") {
  detail::Lt lt = MockEpilogue::library();
  const detail::LtLayout layout =
      detail::LtShape{CUDA_R_32F, CUBLASLT_ORDER_COL, 8, 8, 8, 1, 0, true}.make(lt);
  const float operand = 0;
  CHECK(detail::LtShape::read(lt, layout.get()).matrix(&operand).has_value());
  lt.get_layout = [](cublasLtMatrixLayout_t from, cublasLtMatrixLayoutAttribute_t name, void* to,
                     std::size_t size, std::size_t* written) {
    if (name != detail::kLtBatchMode)
      return cublasLtMatrixLayoutGetAttribute(from, name, to, size, written);
    *static_cast<std::uint32_t*>(to) = 1;  // CUBLASLT_BATCH_MODE_POINTER_ARRAY
    return CUBLAS_STATUS_SUCCESS;
  };
  CHECK_FALSE(detail::LtShape::read(lt, layout.get()).matrix(&operand).has_value());

  lt.version = [] { return std::size_t{140000}; };
  const detail::LtOperation operation = detail::new_operation(lt, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  CHECK_FALSE(detail::sets_unknown_attribute(lt, operation.get()));
  MockEpilogue::of(operation.get())[45] = "set";
  CHECK(detail::sets_unknown_attribute(lt, operation.get()));
}

TEST_CASE("Verified GEMMs in two streams are clean, and write nothing more to the job's buffers",
          "[verify]") {
  const auto train = [](Watched* watched) {
    Gemms layers[2];
    for (int step = 0; step < 4; ++step) {
      for (int i = 0; i < 2 * Gemms::kKinds; ++i)
        layers[i % 2].run(static_cast<Gemms::Kind>(i / 2));
      if (watched != nullptr) watched->monitor.step(layers[0].stream);
    }
    return std::pair(layers[0].digest(), layers[1].digest());
  };
  const auto unwatched = train(nullptr);
  Watched watched;

  CHECK(train(&watched) == unwatched);

  const Verdict verdict = watched.verdict();
  CHECK(verdict.outcome() == Outcome::kClean);
  CHECK(verdict.coverage.at(Check::kRecompute).checked > 0.5);
}

TEST_CASE("The device saves the operands of a mismatch before the job overwrites them",
          "[verify]") {
  Watched watched;
  const OwnedStream stream;
  const DeviceArray<float> weights(std::vector<float>(64, 1.0F));
  faults::Defect defect({.skipped_calls = 40, .max_strikes = 1});
  const auto update = [&](std::span<void* const> at) {
    update_kernel<<<1, 64, 0, stream>>>(static_cast<float*>(at[0]));
    pytorch::strike_on_gpu(0, defect.next(faults::kFloat32, 64, 64), at[0], stream);
  };

  for (int step = 0; step < 4; ++step) {
    for (int i = 0; i < 12; ++i)
      watched.verifier.run("update", {{{weights.get(), 64, Dtype::kFloat32}, Access::kUpdate}},
                           update, stream);
    watched.step(stream);
  }

  CHECK(findings_of(watched.verdict()) == "proof recompute gpu 0@1");
  const std::string kept =
      read_file(*std::filesystem::directory_iterator(watched.folder.path / "captures"));
  const float first =
      detail::load<float>(reinterpret_cast<const std::byte*>(&kept[kept.size() - 256]));
  CHECK(std::abs(first - (10 - 9 * std::pow(0.9, 20))) < 1e-4);
}

TEST_CASE("Results that a full ring drops are a gap, and a later fault is still proven",
          "[verify]") {
  const Warnings quiet;
  Watched watched(16);
  const OwnedStream stream;
  const DeviceArray<float> weights(std::vector<float>(64, 1.0F));
  const auto call = [&](bool is_faulty) {
    faults::Defect defect({.rate = is_faulty ? 1.0 : 0.0, .max_strikes = 1});
    const auto update = [&](std::span<void* const> at) {
      update_kernel<<<1, 64, 0, stream>>>(static_cast<float*>(at[0]));
      pytorch::strike_on_gpu(0, defect.next(faults::kFloat32, 64, 64), at[0], stream);
    };
    watched.verifier.run("update", {{{weights.get(), 64, Dtype::kFloat32}, Access::kUpdate}},
                         update, stream);
  };
  {
    const auto stall = watched.monitor.shared().drain.stall();
    for (int i = 0; i < 40; ++i) call(i == 39);
    check(cudaStreamSynchronize(stream));
  }
  const std::uint64_t rounds = watched.monitor.shared().drain.rounds();
  REQUIRE(eventually([&] { return watched.monitor.shared().drain.rounds() > rounds + 1; }));

  for (int step = 0; step < 6; ++step) {
    call(step == 3);
    watched.step(stream);
  }

  const Verdict verdict = watched.verdict();
  CHECK(findings_of(verdict) == "proof recompute gpu 0@3");
  CHECK_THAT(gaps_of(verdict), contains("ring_full"));
}

TEST_CASE("A graph that the job launches by itself counts as out of reach", "[verify]") {
  Gemms layer;
  const auto work = [&] {
    layer.run(Gemms::kPlain);
    layer.run(Gemms::kLtAccumulating);
  };
  const std::size_t nodes = Graph(layer.stream, work).nodes;
  Watched watched;

  const Graph graph(layer.stream, work);
  for (int step = 0; step < 6; ++step) {
    graph.launch(layer.stream);
    watched.step(layer.stream);
  }

  CHECK(graph.nodes == nodes);
  const Verdict verdict = watched.verdict();
  CHECK(findings_of(verdict).empty());
  CHECK(verdict.coverage.at(Check::kRecompute).reachable == 0);
  CHECK(verdict.outcome() == Outcome::kUnknown);
}

TEST_CASE("The host's verifier refuses a GPU's monitor", "[verify]") {
  const TempFolder folder;
  sdcwatch::cuda::Monitor monitor({.out = folder.path});
  CHECK_THROWS_WITH(sdcwatch::Verifier(monitor), contains("needs a cuda::Verifier"));
}

TEST_CASE("A verifier starts afresh after a reset, and a forked child may destroy it", "[reset]") {
  for (int round = 0; round < 2; ++round) {
    {
      Gemms layer;
      std::optional<Watched> watched(std::in_place);
      const Graph graph(layer.stream, [&] { layer.run(Gemms::kLtAccumulating); });
      for (int step = 0; step < 3; ++step) {
        layer.run(Gemms::kPlain);
        watched->step(layer.stream);
      }
      const Verdict verdict = watched->verdict();
      CHECK(findings_of(verdict).empty());
      CHECK(verdict.coverage.at(Check::kRecompute).checked > 0);

      const pid_t child = fork();
      if (child == 0) {
        watched.reset();
        _exit(0);
      }
      int status = 1;
      waitpid(child, &status, 0);
      CHECK(status == 0);
    }
    check(cudaDeviceReset());
  }
}

TEST_CASE("The shim hands over a library's own calls, and none counts twice", "[verify]") {
  Watched watched;
  Gemms wrapped;
  Gemms direct(false);
  REQUIRE(pytorch::hook_shim([]() noexcept {}));

  for (Gemms* layer : {&wrapped, &direct}) {
    for (const Gemms::Kind kind : {Gemms::kPlain, Gemms::kLtFp8, Gemms::kLtAccumulating})
      layer->run(kind);
    watched.step(layer->stream);
  }

  CHECK(watched.verdict().outcome() == Outcome::kClean);
  CHECK(read_log(watched.folder.path).operations == 6);
}

TEST_CASE("Further runs write an epilogue's outputs elsewhere, and compare them", "[verify]") {
  using Mock = MockEpilogue;
  const int struck = GENERATE(-1, 0, 1, 2);
  CAPTURE(struck);
  Watched watched;
  const OwnedStream stream;
  const DeviceArray<float> memory(std::vector<float>(8 * 64, 0.0F));
  const auto part = [&](std::ptrdiff_t i) { return memory.get() + 64 * i; };
  const detail::Lt lt = Mock::library();
  const detail::LtOperation operation = detail::new_operation(lt, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  lt.set(operation.get(), CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_GELU_AUX);
  lt.set(operation.get(), CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, std::int64_t{8});
  lt.set(operation.get(), CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, part(3));
  lt.set(operation.get(), CUBLASLT_MATMUL_DESC_AMAX_D_POINTER, part(4));
  const detail::LtLayout layout =
      detail::LtShape{CUDA_R_32F, CUBLASLT_ORDER_COL, 8, 8, 8, 1, 0, true}.make(lt);
  const float factors[] = {1, 0};

  for (int step = 0; step < 30; ++step) {
    Mock::next_wrong = step == 20 || step == 22 ? struck : -1;
    succeed(detail::LtCall(lt, {nullptr, operation.get(), &factors[0], part(0), layout.get(),
                                part(1), layout.get(), &factors[1], part(2), layout.get(), part(2),
                                layout.get(), nullptr, nullptr, 0, stream})
                .watch());
    watched.step(stream);
  }

  // Nothing could save the first mismatch's operands, so the calls after it get further runs at
  // once.
  // Other streams may update an amax, so it proves nothing.
  CHECK(
      findings_of(watched.verdict()) ==
      (struck < 0 || struck == 2 ? "" : "suspicion recompute gpu 0@20; proof recompute gpu 0@22"));
  const std::vector<float> after = memory.read();
  CHECK(after[3UL * 64] == 8);
  CHECK(after[4UL * 64] == (struck == 2 ? 32 : 30));
}

// These need a card that is wrong, and so cudasim's `--fault`.

TEST_CASE("Each path proves a faulty GEMM unit", "[.faulty_gemm]") {
  const auto kind = static_cast<Gemms::Kind>(GENERATE(range(0, int{Gemms::kKinds})));
  const bool wrapped = kind == Gemms::kBatched || GENERATE(true, false);
  CAPTURE(int{kind}, wrapped);
  REQUIRE((wrapped || pytorch::hook_shim([]() noexcept {})));
  Watched watched;
  Gemms layer(wrapped);

  for (int step = 0; step < 100; ++step) {
    layer.run(kind);
    watched.step(layer.stream);
  }

  CHECK_THAT(findings_of(watched.verdict()), contains("proof recompute gpu 0@"));
}
