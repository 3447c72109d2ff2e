// The GPU's side of the PyTorch extension, which needs no torch.

// NOLINTNEXTLINE(bugprone-suspicious-include): one unit, since each compiles the whole scan kernel.
#include <sdcwatch/sdcwatch.hpp>

#include "../../bindings/torch/core/gpu.cu"
#include "../support/catch.hpp"
#include "../support/evidence.hpp"
#include "../support/folder.hpp"
#include "../support/reference.hpp"
#include "support.cuh"

using namespace sdcwatch;
using namespace test;
using detail::Kind;
using detail::Request;

TEST_CASE("The torch op's rows hold each tensor's summary, also from a graph", "[torch]") {
  constexpr std::size_t kTensors = 70;
  std::vector<float> values = normal_values(kTensors * 50, 3);
  values[100] = NAN;
  const DeviceArray<float> memory(values);
  const DeviceArray<Summary> summaries(kTensors);
  const DeviceArray<double> reals(kTensors * pytorch::kReals);
  const DeviceArray<std::int64_t> counts(kTensors * pytorch::kCounts);
  std::vector<Request> requests(kTensors);
  for (std::size_t i = 0; i < kTensors; ++i)
    requests[i].tensor = {memory.get() + 50 * i, i % 50, Dtype::kFloat32};
  const OwnedStream stream;

  // The first use allocates, which must not break the capture.
  Graph(stream, [&] {
    pytorch::scan_on_gpu(0, requests, summaries.get(), stream);
    pytorch::unpack_on_gpu(0, summaries.get(), kTensors, reals.get(), counts.get(), stream);
  }).launch(stream);

  const std::vector<double> real = reals.read();
  const std::vector<std::int64_t> counted = counts.read();
  for (std::size_t i = 0; i < kTensors; ++i) {
    CAPTURE(i);
    const Summary expected = scan(std::span(values).subspan(50 * i, i % 50));
    const std::int64_t* row = &counted[i * pytorch::kCounts];
    CHECK(std::abs(real[i * pytorch::kReals] - expected.l2_norm()) <= 1e-6 * expected.l2_norm());
    CHECK(real[i * pytorch::kReals + 1] == expected.abs_max());
    CHECK(static_cast<std::uint64_t>(row[1]) == expected.digest());
    CHECK(row[2] == (i == 2 ? 1 : 0));
    CHECK(std::ranges::equal(expected.histogram(), std::span(row + 5, Summary::kHistogramBins)));
  }
}

TEST_CASE("A graph's replays read the loss and its scale from the GPU, and copy their summaries",
          "[torch]") {
  const TempFolder folder;
  const Config config{.out = folder.path};
  detail::Recorder recorder(config, pytorch::open_gpu(0, config.ring_records, 0),
                            detail::CostModel::gpu());
  const DeviceArray<std::uint16_t> gradient(
      std::vector<std::uint16_t>(16, 0x4600));  // 8192 in bf16.
  const DeviceArray<float> scale(1);
  const DeviceArray<Summary> copies(2);
  Request requests[] = {{{gradient.get(), 16, Dtype::kBFloat16},
                         Parts::kMoments,
                         recorder.tensors().named_label("weight", Kind::kGradient, {}, {}),
                         1,
                         scale.get()},
                        {{scale.get(), 1, Dtype::kFloat32},
                         Parts::kMoments,
                         recorder.tensors().named_label("loss", Kind::kLoss, {}, {}),
                         1,
                         scale.get()}};
  requests[0].label.flags = detail::kScaled;
  const Stream stream = pytorch::new_stream(0);
  const Graph graph(stream,
                    [&] { recorder.tensors().record(requests, true, stream, copies.get()); });

  for (const float value : {1024.0F, 512.0F}) {
    scale.write({&value, 1});
    graph.launch(stream);
    recorder.end_step(stream);
  }
  CHECK(copies.read()[0].l2_norm() == 4 * 8192);
  recorder.close();

  std::map<std::pair<Kind, std::uint64_t>, double> found;
  for (const detail::Record& record : read_log(folder.path).records) {
    const Kind kind = record.label.kind;
    found[{kind, record.label.step}] =
        kind == Kind::kLoss ? record.factor : Summary(record.result).l2_norm();
  }
  CHECK(found == decltype(found){{{Kind::kGradient, 0}, 32},
                                 {{Kind::kGradient, 1}, 64},
                                 {{Kind::kLoss, 0}, 1024},
                                 {{Kind::kLoss, 1}, 512}});
}
