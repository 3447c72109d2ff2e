"""DeepSpeed, with any ZeRO stage.

torchrun --nproc-per-node 4 examples/torch/train_deepspeed.py --stage 2
deepspeed --num_gpus 4 examples/torch/train_deepspeed.py --stage 2
"""

import common
import deepspeed
import torch
import torch.distributed as dist

import sdcwatch

ACCUMULATION_STEPS = 2
MICROBATCH_SIZE = 4

options = common.parser(__doc__)
options.add_argument("--stage", type=int, choices=range(4), default=1)
options.add_argument("--dtype", choices=["fp32", "bf16", "fp16"], default="fp32")
options.add_argument("--local_rank", type=int, help="passed by the deepspeed launcher")
arguments = options.parse_args()

device = common.join_job()
if device.type == "cpu":
    # Skips the shared-memory op, which serves only inference, compiles slowly and litters /dev/shm.
    deepspeed.ops.__compatible_ops__ = {}
    # DeepSpeed asks for fp16 instructions, but torch can compute without them.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True

model = common.GPT()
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
batches = common.Batches(arguments.text, dist.get_rank(), device)

sdcwatch.watch(engine)

for _ in range(arguments.steps * ACCUMULATION_STEPS):
    tokens, targets = batches.next(MICROBATCH_SIZE)
    loss = common.cross_entropy(engine(tokens), targets)
    engine.backward(loss)
    engine.step()  # Updates the weights only after the last microbatch of a step.

weights = (getattr(p, "ds_tensor", p) for p in model.parameters())
common.leave_job(weights, loss.item())
