"""The model of train_megatron.py. A replay builds it with the same function as the job.

sdcwatch diagnose evidence --factory examples/torch/megatron_model.py:build_2_by_2
"""

from typing import Any

import common
import megatron_on_cpu
import torch
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

CONTEXT = 32


def precision(dtype: torch.dtype) -> dict[str, Any]:
    return {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}


def build(
    tensor_parallel: int,
    pipeline_parallel: int,
    dtype: torch.dtype,
    device: torch.device,
    expert_parallel: int = 0,
    replicas: int = 1,
    sinks: bool = False,
) -> Any:
    """Builds this rank's part of the model. With `expert_parallel`, it is a mixture of experts."""
    experts = 2 * expert_parallel or None
    parallel_state.initialize_model_parallel(
        tensor_parallel,
        pipeline_parallel,
        expert_model_parallel_size=expert_parallel or 1,
        num_distributed_optimizer_instances=replicas,
    )
    if device.type == "cpu":
        megatron_on_cpu.patch()
    else:
        model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=tensor_parallel,
        pipeline_model_parallel_size=pipeline_parallel,
        pipeline_dtype=dtype,
        expert_model_parallel_size=expert_parallel or 1,
        num_moe_experts=experts,
        moe_token_dispatcher_type="alltoall",
        softmax_type="learnable" if sinks else "vanilla",
        use_cpu_initialization=True,
        batch_p2p_sync=False,  # A device-wide wait that only old versions of torch need.
        finalize_model_grads_func=finalize_model_grads,
        **precision(dtype),
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(experts),
        vocab_size=common.VOCABULARY,
        max_sequence_length=CONTEXT,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    ).to(device)


def build_2_by_2() -> Any:
    """For --tensor-parallel 2 --pipeline-parallel 2. A replay has chosen the GPU already."""
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    return build(2, 2, torch.float32, device)
