"""DeepSpeed, with any ZeRO stage, or as a pipeline.

torchrun --nproc-per-node 4 examples/torch/train_deepspeed.py --stage 2
deepspeed --num_gpus 4 examples/torch/train_deepspeed.py --stage 2
"""

import common
import deepspeed
import torch
from torch import nn

import sdcwatch

ACCUMULATION_STEPS = 2
MICROBATCH_SIZE = 4

options = common.parser(__doc__)
options.add_argument("--stage", type=int, choices=range(4), default=1)
options.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32")
options.add_argument("--pipeline-parallel", type=int, default=1, metavar="N")
options.add_argument("--own-backward", action="store_true", help="call loss.backward() directly")
options.add_argument("--local_rank", type=int, help="passed by the deepspeed launcher")
arguments = options.parse_args()

device = common.join_job()
if device.type == "cpu":
    # Skips the shared-memory op, which serves only inference, compiles slowly and litters /dev/shm.
    deepspeed.ops.__compatible_ops__ = {}
    # DeepSpeed asks for fp16 instructions, but torch can compute without them.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True

gpt = common.GPT()
model: nn.Module = gpt
if arguments.pipeline_parallel > 1:
    deepspeed.init_distributed()
    layers = [gpt.embedding, *gpt.blocks, gpt.norm, gpt.head]
    model = deepspeed.PipelineModule(
        layers, arguments.pipeline_parallel, loss_fn=common.cross_entropy
    )
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3),
    config={
        "train_micro_batch_size_per_gpu": MICROBATCH_SIZE,
        "gradient_accumulation_steps": ACCUMULATION_STEPS,
        "bf16": {"enabled": arguments.dtype == "bf16"},
        "fp16": {"enabled": arguments.dtype == "fp16"},
        "zero_optimization": {
            "stage": arguments.stage,
            "reduce_bucket_size": 20_000,  # The default would allocate gigabytes.
            # By default, parameters as small as these would stay whole in stage 3.
            "stage3_param_persistence_threshold": 0,
        },
    },
)
batches = common.Batches(arguments.text, engine.data_parallel_group.rank(), device)

sdcwatch.watch(engine)

for _ in range(arguments.steps):
    microbatches = (batches.next(MICROBATCH_SIZE) for _ in range(ACCUMULATION_STEPS))
    if arguments.pipeline_parallel > 1:
        loss = engine.train_batch(microbatches)
        continue
    for tokens, targets in microbatches:
        loss = common.cross_entropy(engine(tokens), targets)
        if arguments.own_backward:
            engine.scale(loss).backward()
        else:
            engine.backward(loss)
        engine.step()  # Updates the weights only after the last microbatch of a step.

weights = (getattr(p, "ds_tensor", p) for p in model.parameters())
common.leave_job(weights, loss.item())
