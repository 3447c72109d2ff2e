"""A check of all weights across replicas, beside Megatron-Core's own, on one of its models.

torchrun --standalone --nproc-per-node 3 bench/torch_megatron.py

sdcwatch's time is that of scanning and recording them all. Its judge runs outside the job, and the
time of that is given apart. One rank then gets a wrong bit, and both say what they see.
"""

import json
import shutil
import subprocess
import tempfile

import timing

# isort: split
import common
import megatron_on_cpu
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import check_param_hashes_across_dp_replicas

import sdcwatch

ROUNDS = 10


def main() -> None:
    device = common.join_job()
    parallel_state.initialize_model_parallel()
    if device.type == "cpu":
        megatron_on_cpu.patch()
        torch.Tensor.cuda = lambda tensor: tensor  # type: ignore[assignment, method-assign, misc]
    config = TransformerConfig(
        num_layers=8,
        hidden_size=768,
        num_attention_heads=12,
        use_cpu_initialization=True,
        params_dtype=torch.bfloat16,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), 8192, 256).to(device)
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(folder)
    watcher = sdcwatch.watch(
        model, out=folder[0], state_bytes_per_step=1 << 40, log_bytes_per_step=1 << 16
    )

    def theirs() -> bool:
        return bool(check_param_hashes_across_dp_replicas([model], cross_check=True))

    def ours() -> None:
        dist.all_reduce(torch.ones(1, device=device))  # Both end when the slowest rank does.
        watcher.step()
        dist.barrier()

    megatron_seconds, our_seconds = timing.best_seconds([theirs, ours], ROUNDS)
    if dist.get_rank() == 0:
        sdcwatch.faults.corrupt(model.get_parameter("decoder.layers.3.mlp.linear_fc1.weight"))
    all_match = theirs()
    ours()
    watcher.close()
    dist.barrier()
    if dist.get_rank() == 0:
        command = [timing.PROGRAM, "analyze", folder[0], "--json"]
        judging = timing.seconds(lambda: subprocess.run(command, capture_output=True))
        finding = json.loads(subprocess.run(command, capture_output=True).stdout)["findings"][0]
        size = sum(p.numel() for p in model.parameters())
        ratio = megatron_seconds / our_seconds
        print(f"{size:,} parameters, {dist.get_world_size()} ranks")
        print(f"Megatron {1e3 * megatron_seconds:.1f} ms; with rank 0 wrong it returns {all_match}")
        print(f"sdcwatch {1e3 * our_seconds:.1f} ms, {ratio:.1f} times faster")
        print(f"  it names rank {finding['rank']} and {finding['site']}")
        print(f"  its judge takes {1e3 * judging:.0f} ms for all {ROUNDS + 1} checks")
        shutil.rmtree(folder[0])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
