// sdcwatch._C. Its stubs are in bindings/python/sdcwatch/_C.pyi.

#include <pybind11/stl.h>

#include "captures/captures.hpp"
#include "captures/tensor_files.hpp"
#include "collectives/hook.hpp"
#include "core/defects.hpp"
#include "core/file_hook.hpp"
#include "core/settings.hpp"
#include "scan/scan.hpp"
#include "tensors/gradients.hpp"
#include "tensors/lineage.hpp"
#include "tensors/module_hooks.hpp"
#include "verify/hook.hpp"
#include "verify/python_call.hpp"
#include "verify/watched_graph.hpp"
#include "work/updates.hpp"

namespace sdcwatch::pytorch {
namespace {

using namespace pybind11::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

std::vector<Summary> scan_to_host(const std::vector<at::Tensor>& tensors) {
  const at::Tensor results = scan_tensors(tensors, Parts::kAll).cpu();
  return {summaries_in(results), summaries_in(results) + tensors.size()};
}

void bind_scan(py::module_& module) {
  const auto bytes_of = [](const Summary& summary) {
    return py::bytes(reinterpret_cast<const char*>(&summary), sizeof(summary));
  };
  py::class_<Summary>(module, "Summary", "What one pass over a tensor yields.")
      .def_property_readonly("count", &Summary::count)
      .def_property_readonly("digest", &Summary::digest)
      .def_property_readonly("l2_norm", &Summary::l2_norm)
      .def_property_readonly("abs_max", &Summary::abs_max)
      .def_property_readonly("kurtosis", &Summary::kurtosis)
      .def_property_readonly("nan_count", &Summary::nan_count)
      .def_property_readonly("inf_count", &Summary::inf_count)
      .def_property_readonly("zero_count", &Summary::zero_count)
      .def_property_readonly(
          "histogram",
          [](const Summary& s) { return std::vector(s.histogram().begin(), s.histogram().end()); })
      .def_static("bin_edges",
                  [] {
                    std::vector<double> edges(Summary::kHistogramBins + 1);
                    for (std::size_t i = 0; i < edges.size(); ++i) edges[i] = Summary::bin_edge(i);
                    return edges;
                  })
      .def(py::pickle(bytes_of,  // For `all_gather_object`, and not for keeping.
                      [](const py::bytes& state) {
                        const std::string_view bytes = state;
                        if (bytes.size() != sizeof(Summary))
                          throw ConfigError("the summary was pickled by another sdcwatch");
                        return detail::load<Summary>(
                            reinterpret_cast<const std::byte*>(bytes.data()));
                      }))
      .def(
          "__eq__",
          [](const Summary& a, const Summary& b) {
            return a.count() == b.count() && a.digest() == b.digest();
          },
          py::is_operator())
      .def("__hash__", &Summary::digest)
      .def("__repr__", [](const Summary& s) {
        return fmt::format(
            "Summary(count={}, l2_norm={:.6g}, abs_max={:.6g}, digest={:#018x}, nan_count={}, "
            "inf_count={}, zero_count={})",
            s.count(), s.l2_norm(), s.abs_max(), s.digest(), s.nan_count(), s.inf_count(),
            s.zero_count());
      });
  module.def("scan", torch::wrap_pybind_function_no_gil(scan_to_host));
  module.def(
      "scan_moments",
      [](const std::vector<at::Tensor>& tensors) {
        return unpack_all(scan_tensors(tensors, Parts::kMoments, Order::kMemory));
      },
      WithoutGil());
}

/// docs/pytorch.md describes them. None waits for the GPU or the disk.
std::map<std::string, double> metrics_of(const TorchMonitor& monitor) {
  const detail::SharedState& shared = monitor.recorder().shared();
  const detail::RankTotals::Values totals = shared.totals.values();
  const auto real = [](std::uint64_t count) { return static_cast<double>(count); };
  return {
      {"operations_checked", real(totals.checked)},
      {"share_checked", real(totals.checked) / real(std::max<std::uint64_t>(1, totals.operations))},
      {"own_proofs", real(totals.proofs)},
      {"job_proofs", shared.control.proofs_in_job()},
      {"job_suspicions", shared.control.suspicions_in_job()},
      {"records_lost", real(totals.lost)},
      {"overhead", totals.overhead()}};
}

void bind_recording(py::module_& module) {
  py::enum_<detail::Admission>(module, "Admission")
      .value("unknown", detail::Admission::kUnknown)
      .value("pending", detail::Admission::kPending)
      .value("admitted", detail::Admission::kAdmitted)
      .value("refused", detail::Admission::kRefused);
  const py::class_<Group> group(module, "Group");
  py::class_<Proof>(module, "Proof", "A fault that this rank has proven by itself.")
      .def_readonly("step", &Proof::step)
      .def_readonly("site", &Proof::site)
      .def_readonly("detail", &Proof::detail)
      .def("__repr__", [](const Proof& p) {
        return fmt::format("Proof(step {}, in {}: {})", p.step, p.site, p.detail);
      });

  py::class_<TorchMonitor, std::shared_ptr<TorchMonitor>> monitor(module, "TorchMonitor");
  bind_captures(monitor);
  monitor.def(py::init<const TorchConfig&, int>(), WithoutGil())
      .def_property_readonly(
          "rank", [](const TorchMonitor& r) { return r.recorder().shared().identity.rank; })
      .def_property_readonly(
          "world_size",
          [](const TorchMonitor& r) { return r.recorder().shared().identity.world_size; })
      .def_property_readonly("activations",
                             [](const TorchMonitor& r) { return r.activations.load(); })
      .def_property_readonly("gradients", [](const TorchMonitor& r) { return r.gradients.load(); })
      .def("world", [](const TorchMonitor& /*self*/) { return Group(); })
      .def("group", [](TorchMonitor& r, std::string_view name,
                       const std::vector<int>& ranks) { return r.group(name, ranks); })
      .def("set_loss_scale", [](TorchMonitor& r, double scale) { r.set_loss_scale(scale, {}); })
      .def("set_loss_scale_tensor",
           [](TorchMonitor& r, const at::Tensor& scale) {
             const bool usable =
                 is_readable(scale) && scale.scalar_type() == at::kFloat && scale.numel() == 1;
             r.set_loss_scale(1, usable ? scale : at::Tensor());
           })
      .def("record_loss",
           [](TorchMonitor& r, const at::Tensor& loss) {
             r.guarded([&] {
               const at::Tensor local = local_part(loss);
               if (!is_readable(local) || !local.is_floating_point() || local.numel() != 1)
                 throw Error("record_loss takes one floating-point number");
               r.record_loss(loss, local);
             });
           })
      .def(
          "make_room", [](TorchMonitor& r) { r.guarded([&] { r.verifier().make_room(); }); },
          WithoutGil())
      .def("seek_twins", [](TorchMonitor& r) { r.verifier().seek_twins(); })
      .def("expect_padding", [](TorchMonitor& r) { r.recorder().collectives().expect_padding(); })
      .def("note_unwatched",
           [](TorchMonitor& r, const std::string& what) {
             r.guarded([&] { r.note_unwatched(what); });
           })
      .def(
          "end_step",
          [](TorchMonitor& r) {
            r.guarded([&] {
              OperationHook::install();
              if (Census::end_step(r)) r.verifier().sampler()->meter_next_step();
            });
            r.guarded([&] {
              CollectiveHook::get().end_step();
              if (Writes* writes = Writes::current()) writes->end_step();
              r.end_step();
            });
          },
          WithoutGil())
      .def(
          "end_forward", [](TorchMonitor& r) { r.guarded([&] { r.queue().end_pass(); }); },
          WithoutGil())
      .def(
          "flush_scans", [](TorchMonitor& r) { r.guarded([&] { r.queue().flush(); }); },
          WithoutGil())
      .def("take_proofs",
           [](TorchMonitor& r) { return r.recorder().shared().control.take_proofs(); })
      .def("metrics", metrics_of)
      .def_property_readonly(
          "admission",
          [](const TorchMonitor& r) { return r.recorder().shared().control.admission(); })
      .def_property_readonly(
          "has_judge",
          [](const TorchMonitor& r) { return r.recorder().shared().control.has_judge(); })
      .def_property_readonly(
          "needs_judge",
          [](const TorchMonitor& r) { return r.recorder().shared().needs_judge.load(); })
      .def_property_readonly(
          "notice_ms",
          [](const TorchMonitor& r) { return r.recorder().shared().control.notice().count(); })
      .def_property_readonly(
          "job_key",
          [](const TorchMonitor& r) { return py::bytes(r.recorder().shared().identity.job_key()); })
      .def("should_stop", [](TorchMonitor& r) { return r.should_stop(); })
      .def(
          "may_checkpoint", [](TorchMonitor& r) { return r.may_checkpoint(); }, WithoutGil())
      .def_property_readonly("replica_turns",
                             [](const TorchMonitor& r) { return r.budget().plan().replica_turns; })
      .def("note_crash", [](TorchMonitor& r) { r.recorder().shared().drain.note_crash(); })
      .def("note_abort", [](TorchMonitor& r) { r.recorder().note_abort(); })
      .def(
          "close",
          [](TorchMonitor& r) {
            r.guarded([&] { r.queue().flush(); });
            r.queue().drop();
            r.close();
          },
          WithoutGil());
}

/// A `Stopwatch` for Python, which has no scopes to tie one to.
void bind_timing(py::module_& module) {
  using detail::Stopwatch;
  static thread_local std::vector<Stopwatch::Account*> outer;
  py::enum_<CostPart>(module, "CostPart")
      .value("captures", CostPart::kCaptures)
      .value("other", CostPart::kOther);
  module.def("start_timing", [](TorchMonitor* r, CostPart part) {
    outer.push_back(
        Stopwatch::switch_to(r != nullptr ? r->recorder().shared().account(part) : nullptr));
  });
  module.def("stop_timing", [] {
    if (outer.empty()) return;
    Stopwatch::switch_to(outer.back());
    outer.pop_back();
  });
  module.def("scale_cost_model", [](double bytes, double flops) {
    TorchMonitor::gpu_model = detail::CostModel::gpu();
    TorchMonitor::gpu_model.bytes_per_ns *= bytes;
    TorchMonitor::gpu_model.check_bytes_per_ns *= bytes;
    TorchMonitor::gpu_model.flops_per_ns *= flops;
  });
}

void bind_sites(py::module_& module) {
  py::class_<TensorRef>(module, "TensorRef")
      .def(py::init<const py::object&, py::str, std::optional<py::str>>(), "owner"_a, "attribute"_a,
           "key"_a = py::none())
      .def("get", [](const TensorRef& source) -> py::object {
        py::object value = source.get();
        return value ? value : py::none();
      });
  py::class_<ActivationSite>(module, "ActivationSite")
      .def(py::init<std::shared_ptr<TorchMonitor>, std::string_view, Group>())
      .def("record", &ActivationSite::record)
      .def("record_loss_in", &ActivationSite::record_loss_in);
  py::class_<Layer, std::shared_ptr<Layer>>(module, "Layer")
      .def(py::init<std::shared_ptr<TorchMonitor>, std::string, std::optional<ActivationSite>>())
      .def("tap", &ModuleHooks::hook_for);
  module.def("install_module_hooks", ModuleHooks::install);
  module.def("expect_recompute", ModuleHooks::seek);
  py::class_<BackwardPass, std::shared_ptr<BackwardPass>>(module, "BackwardPass")
      .def(py::init<std::shared_ptr<TorchMonitor>>());
  py::class_<GradientSite, std::shared_ptr<GradientSite>>(module, "GradientSite")
      .def(py::init<std::shared_ptr<BackwardPass>, const std::vector<GradientSite::Segment>&,
                    Group>())
      .def_static("record_all", &GradientSite::record_all);
  py::class_<Gradients>(module, "Gradients")
      .def(py::init<>())
      .def("add", &Gradients::add)
      .def("attach", &Gradients::attach)
      .def("refresh", &Gradients::refresh)
      .def("end_step", &Gradients::end_step);
  py::class_<Replicas::Sharing>(module, "Sharing")
      .def(py::init<Group, bool, std::optional<py::str>, bool, bool, bool>());
  py::class_<Replicas>(module, "Replicas")
      .def(py::init<std::shared_ptr<TorchMonitor>, std::string, std::optional<std::uint64_t>>())
      .def("add", &Replicas::add)
      .def("retire_all", &Replicas::retire_all)
      .def("record_derived", &Replicas::record_derived)
      .def("record_persistent", &Replicas::record_persistent)
      .def("record_reduced", &Replicas::record_reduced);
  module.def("set_grad_accumulates", [](bool value) { GradientHook::grad_accumulates = value; });
  module.def("in_training_forward", in_training_forward);
  module.def("in_unseen_second_forward", in_unseen_second_forward);
  module.def("set_evaluating", [](bool value) { return std::exchange(evaluating(), value); });
}

void bind_work(py::module_& module) {
  module.def("follow_writes_for", Writes::open_for, py::arg().none());
  module.def("forget_writes", Writes::start_afresh);
  module.def("begin_update", Update::begin);
  module.def("end_update", Update::end);
  module.def("gradient_origin", [](const at::Tensor& whole) {
    std::pair<std::optional<std::string>, bool> origin;
    const at::Tensor weight = local_part(whole);
    if (Writes* writes = Writes::current(); writes != nullptr && is_readable(weight)) {
      writes->locked([&] {
        History& history = writes->histories.of(Histories::storage_of(weight));
        history.is_state = true;
        if (history.reduced_in != nullptr) origin.first = *history.reduced_in;
        origin.second = history.had_own_gradient;
      });
    }
    return origin;
  });
}

void bind_collectives(py::module_& module) {
  using Hook = CollectiveHook;
  py::class_<Traffic>(module, "Traffic")
      .def_readonly("moved", &Traffic::moved)
      .def_readonly("messages", &Traffic::messages)
      .def_readonly("all_reduced", &Traffic::all_reduced);
  module.def("hook_collectives", Hook::install);
  module.def("forget_collectives", Hook::start_afresh);
  module.def(
      "record_collectives_into",
      [](std::shared_ptr<TorchMonitor> monitor) { Hook::get().record_into(std::move(monitor)); },
      WithoutGil());
  module.def("traffic", [] { return Hook::get().traffic(); }, WithoutGil());
  module.def("pause_collectives", Hook::pause);
  module.def("start_coalescing", Hook::start_coalescing);
  module.def("end_coalescing",
             [](std::optional<c10::intrusive_ptr<c10d::Work>> work, bool launched) {
               return Hook::end_coalescing(std::move(work).value_or(nullptr), launched);
             });
}

void bind_operations(py::module_& module) {
  py::enum_<SumOrder>(module, "SumOrder")
      .value("fixed", SumOrder::kFixed)
      .value("unknown", SumOrder::kUnknown)
      .value("by_data", SumOrder::kByData);
  module.def(
      "verify_for",
      [](const std::shared_ptr<TorchMonitor>& monitor) {
        if (monitor) OperationHook::install();
        VerifyGate::open_for(monitor);
      },
      py::arg().none());
  py::class_<detail::SmSets>(module, "SmSets")
      .def(py::init(&sets_of_sms))
      .def("__len__", &detail::SmSets::count)
      .def("open",
           [](detail::SmSets& sets, std::size_t index) {
             return reinterpret_cast<std::uintptr_t>(sets.open(index));
           })
      .def("sms", &detail::SmSets::sms);
  py::class_<detail::SmEvidence>(module, "SmEvidence")
      .def(py::init(
          [](const std::vector<std::pair<std::vector<int>, std::vector<std::uint64_t>>>& sets) {
            std::vector<detail::SetRuns> all;
            all.reserve(sets.size());
            for (const auto& [sms, digests] : sets) all.push_back({sms, digests});
            return weigh(all);
          }))
      .def_readonly("sms", &detail::SmEvidence::sms)
      .def_readonly("failures", &detail::SmEvidence::failures)
      .def_readonly("runs", &detail::SmEvidence::runs)
      .def_readonly("is_steady", &detail::SmEvidence::is_steady)
      .def_property_readonly("names_sms", &detail::SmEvidence::names_sms)
      .def_property_readonly("wants_more_runs", &detail::SmEvidence::wants_more_runs)
      .def("__str__", [](const detail::SmEvidence& found) { return detail::describe(found); });
  module.def("verify_op", OperationHook::opt_in);
  module.def("is_taking_census", Census::is_under_way);
  module.def("verify_calls", PythonHook::wrap);
  module.def("forget_operations", VerifyGate::start_afresh);
  module.def("expect_capture", [](bool is_under_way) {
    VerifyGate::expect_capture(is_under_way);
    SideStream::expect_capture(is_under_way);
  });
  py::class_<WatchedGraph>(module, "WatchedGraph")
      .def(py::init<const std::shared_ptr<TorchMonitor>&>())
      .def("end_capture", &WatchedGraph::end_capture)
      .def("give_up", &WatchedGraph::give_up)
      .def("replay", &WatchedGraph::replay);
  module.def("hook_shim",
             [] { return hook_shim([]() noexcept { const Census::Counted gemm(true); }); });
}

void bind_defects(py::module_& module) {
  using namespace faults;
  py::enum_<Effect>(module, "Effect")
      .value("zero", Effect::kZero)
      .value("low_mantissa_bit", Effect::kLowMantissaBit)
      .value("high_mantissa_bit", Effect::kHighMantissaBit)
      .value("low_exponent_bit", Effect::kLowExponentBit)
      .value("high_exponent_bit", Effect::kHighExponentBit)
      .value("sign_bit", Effect::kSignBit)
      .value("several_bits", Effect::kSeveralBits)
      .value("stuck_bit", Effect::kStuckBit)
      .value("scale", Effect::kScale)
      .value("nan", Effect::kNan)
      .value("inf", Effect::kInf);
  py::enum_<Spread>(module, "Spread")
      .value("one", Spread::kOne)
      .value("periodic", Spread::kPeriodic)
      .value("tile", Spread::kTile);
  py::enum_<Trigger>(module, "Trigger")
      .value("any", Trigger::kAny)
      .value("size", Trigger::kSize)
      .value("exponent", Trigger::kExponent)
      .value("mantissa", Trigger::kMantissa);
  py::class_<Defect, std::shared_ptr<Defect>>(module, "Defect")
      .def(py::init([](Effect effect, Spread spread, Trigger trigger, std::uint64_t period,
                       double rate, double growth, std::uint64_t skipped_calls,
                       std::uint64_t max_strikes, bool fixed, std::uint64_t seed) {
        return new Defect({effect, spread, trigger, period, rate, growth, skipped_calls,
                           max_strikes, fixed, seed});
      }))
      .def("strike", strike)
      .def_property_readonly("strikes", [](const Defect& defect) { return defect.strikes(); });
  py::class_<FaultyOps>(module, "FaultyOps")
      .def(
          py::init<std::shared_ptr<Defect>, const std::vector<std::pair<std::string, std::string>>&,
                   bool, std::optional<std::vector<std::int64_t>>, std::optional<bool>>())
      .def_property_readonly("count", &FaultyOps::count)
      .def("heal", &FaultyOps::heal)
      .def("unregister", &FaultyOps::unregister);
}

}  // namespace

TORCH_LIBRARY(sdcwatch, library) { define_scan_op(library); }

PYBIND11_MODULE(_C, module) {
  const auto& error = py::register_local_exception<Error>(module, "Error", PyExc_RuntimeError);
  py::register_local_exception<ConfigError>(module, "ConfigError",
                                            py::make_tuple(error, py::handle(PyExc_ValueError)));
  module.attr("version") = kVersion;
  module.attr("built_with_cuda") = built_with_cuda();
  module.def("add_file_hook", add_file_hook);
  bind_settings(module);
  bind_tensor_files(module);
  bind_scan(module);
  bind_capture_types(module);
  bind_recording(module);
  bind_timing(module);
  bind_sites(module);
  bind_lineage(module);
  bind_work(module);
  bind_collectives(module);
  bind_operations(module);
  bind_defects(module);
}

}  // namespace sdcwatch::pytorch
