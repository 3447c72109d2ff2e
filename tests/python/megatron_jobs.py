"""Megatron jobs that the example cannot be made to run."""

import importlib.metadata
import importlib.util

import common
import torch
import torch.distributed as dist
from jobs import watch_automatically
from loops import CPU, adam, start, train

STEPS = 8


def release():
    """Megatron-Core's, or (0, 0) without it."""
    version = (
        importlib.metadata.version("megatron-core")
        if importlib.util.find_spec("megatron")
        else "0.0"
    )
    return tuple(map(int, version.split(".")[:2]))


def without_sharing_random_state():
    """Megatron-FSDP does that with CUDA's generator, among tensor-parallel ranks."""
    from megatron.core.distributed.fsdp.mcore_adapter_v1 import FullyShardedDataParallelV1

    FullyShardedDataParallelV1.sync_rng_states_across_tp_group = lambda _: None


def _train(chunk, optimizer, batches, loss_of, before_reducing=lambda: None):
    from megatron.core.distributed import finalize_model_grads

    for _ in range(STEPS):
        chunk.zero_grad_buffer()
        optimizer.zero_grad()
        tokens, targets = batches.next()
        positions = torch.arange(tokens.size(1)).expand_as(tokens)
        future = torch.ones(1, 1, tokens.size(1), tokens.size(1), dtype=torch.bool).triu(1)
        loss_of(tokens, positions, future, labels=targets).float().mean().backward()
        before_reducing()
        finalize_model_grads([chunk])
        optimizer.step()
    common.leave_job(chunk.parameters(), 0)


def _build(fault):
    import megatron_model
    from megatron.core.transformer.module import Float16Module

    watch_automatically()
    if fault:
        fault[0](*fault[1:])
    batches = start()
    gpt = megatron_model.build(1, 1, torch.bfloat16, CPU)
    return gpt, Float16Module(gpt.config, gpt), megatron_model.precision(torch.bfloat16), batches


class _GraphEvent:
    """As for a graph on another stream, a gradient is in place only once its event is awaited."""

    def __init__(self, weight):
        self._gradient, self._values = weight.main_grad, weight.main_grad.clone()
        self._gradient.fill_(torch.nan)

    def finish(self):
        self._gradient.copy_(self._values)


def by_parts(fault):
    """It calls the model's parts, and never its wrapper, as the schedule `combined_1f1b` does."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    gpt, model, precision, batches = _build(fault)
    config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    chunk = DistributedDataParallel(gpt.config, config, model)
    settings = OptimizerConfig(lr=3e-3, use_distributed_optimizer=True, **precision)
    torch.cuda.Stream.wait_event = lambda _stream, event: event.finish()

    def loss_of(tokens, positions, future, labels):
        hidden = gpt.embedding(tokens, positions)
        for layer in gpt.decoder.layers:
            hidden, _ = layer(hidden, future)
        logits, _ = gpt.output_layer(gpt.decoder.final_layernorm(hidden))
        return gpt.compute_language_model_loss(labels, logits)

    def replay_graph():
        gpt.output_layer.weight._cudagraph_wgrad_ready_event = _GraphEvent(gpt.output_layer.weight)

    _train(chunk, get_megatron_optimizer(settings, [chunk]), batches, loss_of, replay_graph)


def has_muon():
    from megatron.core.optimizer import emerging_optimizers

    return emerging_optimizers.HAVE_EMERGING_OPTIMIZERS


def with_muon(fault):
    """The layer-wise optimizer takes the matrices, and the distributed one takes the rest."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer.layer_wise_optimizer import configure_ddp_for_layer_wise_optimizer

    gpt, model, precision, batches = _build(fault)
    gpt.gain = torch.nn.Parameter(torch.ones(8, 8))  # In fp32, it has no master copy.
    layer_wise = {"use_layer_wise_distributed_optimizer": True}
    config = DistributedDataParallelConfig()
    lay_out = configure_ddp_for_layer_wise_optimizer([model], config, **layer_wise)
    layout = lay_out(list(model.parameters()), None, dist.get_world_size(), config)
    chunk = DistributedDataParallel(gpt.config, config, model, full_param_layout=layout)
    settings = OptimizerConfig(optimizer="muon", lr=3e-3, **layer_wise, **precision)

    def loss_of(*inputs, labels):
        return chunk(*inputs, labels=labels) * gpt.gain.mean()

    _train(chunk, get_megatron_optimizer(settings, [chunk]), batches, loss_of)


def with_plain_fsdp(package):
    """Megatron-FSDP around a model and an optimizer that know nothing of Megatron."""
    import megatron_on_cpu

    watch_automatically()
    batches = start()
    megatron_on_cpu.patch()
    gpt = common.GPT()
    model, optimizer = importlib.import_module(package).fully_shard(
        gpt,
        adam(gpt),
        device_mesh=dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "tensor")),
        dp_shard_dim="data",
        tp_dim="tensor",
        fsdp_unit_modules=[common.Block],
        calculate_per_token_loss=True,  # Otherwise it scales as it reduces, which gloo cannot.
        device=CPU,
    )
    train(model, optimizer, batches, STEPS)
