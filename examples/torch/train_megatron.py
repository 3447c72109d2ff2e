"""Megatron-Core, with data, tensor, pipeline and expert parallelism, or with Megatron-FSDP.

torchrun --nproc-per-node 4 examples/torch/train_megatron.py --tensor-parallel 2
"""

from collections.abc import Callable, Iterator

import common
import megatron_model
import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    FullyShardedDataParallel,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

import sdcwatch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SHARDINGS = ("no_shard", "optim", "optim_grads", "optim_grads_params")
CONTEXT = megatron_model.CONTEXT
MICROBATCHES = 2
MICROBATCH_SIZE = 4


def mean_loss(token_losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    loss = token_losses.float().mean()
    return loss, {"loss": loss.detach().clone()}  # Megatron divides `loss` in place.


def forward_step(
    data: Iterator[tuple[Tensor, Tensor]], chunk: nn.Module
) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, dict[str, Tensor]]]]:
    tokens, targets = next(data)
    positions = torch.arange(CONTEXT, device=tokens.device).expand_as(tokens)
    future = torch.ones(1, 1, CONTEXT, CONTEXT, dtype=torch.bool, device=tokens.device).triu(1)
    return chunk(tokens, positions, future, labels=targets), mean_loss


options = common.parser(__doc__)
options.add_argument("--tensor-parallel", type=int, default=1, metavar="N")
options.add_argument("--pipeline-parallel", type=int, default=1, metavar="N")
options.add_argument("--expert-parallel", type=int, default=0, metavar="N", help="2 experts each")
options.add_argument("--sinks", action="store_true", help="learn an attention sink for each head")
options.add_argument("--distributed-optimizer", action="store_true")
options.add_argument("--fsdp", choices=SHARDINGS, help="what Megatron-FSDP shards")
options.add_argument("--fsdp-version", type=int, choices=(1, 2), default=1)
options.add_argument("--replicas", type=int, default=1, metavar="N", help="copies of each shard")
options.add_argument("--dtype", choices=DTYPES, default="fp32")
options.add_argument("--overlap", action="store_true", help="communicate while computing")
arguments = options.parse_args()

device = common.join_job()
dtype = DTYPES[arguments.dtype]
precision = megatron_model.precision(dtype)
gpt = megatron_model.build(
    arguments.tensor_parallel,
    arguments.pipeline_parallel,
    dtype,
    device,
    arguments.expert_parallel,
    arguments.replicas,
    arguments.sinks,
)
config = gpt.config
if dtype != torch.float32:
    gpt = Float16Module(config, gpt)

is_fsdp_1 = bool(arguments.fsdp) and arguments.fsdp_version == 1
overlap_gather = arguments.overlap and arguments.distributed_optimizer
sharding = {
    "use_distributed_optimizer": arguments.distributed_optimizer or is_fsdp_1,
    "overlap_param_gather": overlap_gather,
}
ddp_config = DistributedDataParallelConfig(
    grad_reduce_in_fp32=config.bf16 and not arguments.fsdp,
    gradient_reduce_div_fusion=device.type != "cpu",  # Gloo cannot scale as it reduces.
    num_distributed_optimizer_instances=arguments.replicas,
    overlap_grad_reduce=arguments.overlap,
    bucket_size=10_000,  # Small enough that this model has several buckets to overlap.
    use_megatron_fsdp=bool(arguments.fsdp),
    data_parallel_sharding_strategy=arguments.fsdp or "no_shard",
    **sharding,
    **({"megatron_fsdp_version": 2} if arguments.fsdp_version == 2 else {}),  # 0.16 lacks it.
)
if arguments.fsdp:
    groups = (
        ProcessGroupCollection.use_mpu_process_groups() if arguments.fsdp_version == 2 else None
    )
    chunk = FullyShardedDataParallel(config, ddp_config, gpt, device=device, pg_collection=groups)
else:
    chunk = DistributedDataParallel(config, ddp_config, gpt)
model = [chunk]
clipping = 0.0 if arguments.fsdp_version == 2 else 1.0  # Version 2 needs Transformer Engine for it.
optimizer = get_megatron_optimizer(
    # The default scale, 2**32, would spend the first steps of an fp16 run overflowing.
    OptimizerConfig(lr=3e-3, clip_grad=clipping, initial_loss_scale=2**16, **precision, **sharding),
    model,
)
config.grad_scale_func = optimizer.scale_loss
if arguments.overlap or arguments.fsdp:
    config.no_sync_func = chunk.no_sync  # Only the last microbatch reduces over all ranks.
batches = common.Batches(arguments.text, parallel_state.get_data_parallel_rank(), device, CONTEXT)
forward_backward = get_forward_backward_func()

sdcwatch.watch(model, optimizer)

for _ in range(arguments.steps):
    chunk.zero_grad_buffer()
    optimizer.zero_grad()
    results = forward_backward(
        forward_step_func=forward_step,
        data_iterator=(batches.next(MICROBATCH_SIZE) for _ in range(MICROBATCHES)),
        model=model,
        num_microbatches=MICROBATCHES,
        seq_length=CONTEXT,
        micro_batch_size=MICROBATCH_SIZE,
        forward_only=False,
    )
    optimizer.step()

if overlap_gather:
    chunk.start_param_sync(force_sync=True)  # No forward pass follows to gather the last update.
# Only the last pipeline stage computes the loss.
loss = results[-1]["loss"] if results else torch.zeros((), device=device)
torch.distributed.all_reduce(loss, group=parallel_state.get_pipeline_model_parallel_group())
# Under Megatron-FSDP, the model's own weights may have no memory between two calls.
common.leave_job(optimizer.get_parameters() if arguments.fsdp else chunk.parameters(), loss.item())
