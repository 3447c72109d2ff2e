"""The examples' Megatron model under its own DDP, with and without Megatron's own checks."""

import timing  # noqa: F401

# isort: split
import common
import megatron_model
import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.utils import check_param_hashes_across_dp_replicas


class MegatronJob:
    def __init__(self) -> None:
        device = torch.device("cuda")
        gpt = megatron_model.build(1, 1, torch.float32, device)
        self._config = DistributedDataParallelConfig(overlap_grad_reduce=True, bucket_size=10_000)
        self.model = DistributedDataParallel(gpt.config, self._config, gpt)
        self.optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3), [self.model])
        self.parameters = sum(weight.numel() for weight in gpt.parameters())
        self._tokens, self._targets = common.Batches(common.TEXT, 0, device).next()

    def step(self) -> None:
        tokens, length = self._tokens.clone(), megatron_model.CONTEXT
        positions = torch.arange(length, device=tokens.device).expand_as(tokens)
        future = torch.ones(1, 1, length, length, dtype=torch.bool, device=tokens.device).triu(1)
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        self.model(tokens, positions, future, labels=self._targets).mean().backward()
        finalize_model_grads([self.model])
        self.optimizer.step()

    def step_with_nan_check(self) -> None:
        self._config.check_for_nan_in_grad = True
        self.step()
        self._config.check_for_nan_in_grad = False

    def step_with_hash_check(self) -> None:
        self.step()
        check_param_hashes_across_dp_replicas([self.model], cross_check=True)
