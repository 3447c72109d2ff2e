"""Ordinary training jobs, for bench/budget.py to count and bench/torch_gpu.py to time.

A `shrink` of s divides every width and the tokens by s. That divides each tensor's bytes by s² and
each product's FLOPs by s³, and leaves the launches as they are.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import timing  # noqa: F401

# isort: split
import common
import torch
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

LAYOUTS = ("alone", "ddp", "fsdp")
GPU = torch.device("cuda")


@dataclass
class Recipe:
    """A model on the current GPU, and how it is trained."""

    model: nn.Module
    blocks: Iterable[nn.Module]  # FSDP's units.
    loss: Callable[[nn.Module], Tensor]  # Of one fresh microbatch.
    microbatches: int = 1
    autocast: bool = False
    compiled: str = ""  # "blocks" or "whole"
    optimizer: Callable[..., torch.optim.Optimizer] = functools.partial(
        torch.optim.AdamW, lr=1e-4, fused=True
    )


class Job:
    def __init__(self, recipe: Recipe, layout: str, shrink: int) -> None:
        self._recipe = recipe
        self._graph: torch.cuda.CUDAGraph | None = None
        model: Any = recipe.model
        for block in recipe.blocks if recipe.compiled == "blocks" else ():
            block.compile()
        if layout == "fsdp":
            model.to(memory_format=torch.contiguous_format)  # It shards no other weights.
            has_fp32_buffers = any(isinstance(part, nn.BatchNorm2d) for part in model.modules())
            policy = MixedPrecisionPolicy()
            if recipe.autocast and not has_fp32_buffers:
                policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
            for unit in (*recipe.blocks, model):
                fully_shard(unit, mp_policy=policy)
        if recipe.compiled == "whole":
            model = torch.compile(model)
        if layout == "ddp":
            # The compiler splits graphs at the buckets, and the first must not be the largest.
            torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = (1 << 20) // shrink**2
            model = DistributedDataParallel(model, bucket_cap_mb=25 / shrink**2)
        self.model = model
        self.optimizer = recipe.optimizer(model.parameters())
        self.parameters = sum(weight.numel() for weight in model.parameters())

    def capture(self) -> None:
        """From now on the forward and backward passes are one CUDA graph, as in torchtitan."""
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._run_passes()

    def drop_graph(self) -> None:
        self._graph = None
        self.optimizer.zero_grad()

    def step(self) -> None:
        self._run_passes() if self._graph is None else self._graph.replay()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        if self._graph is None:
            self.optimizer.zero_grad()

    def _run_passes(self) -> None:
        recipe = self._recipe
        no_sync = getattr(self.model, "no_sync", contextlib.nullcontext)
        for left in reversed(range(recipe.microbatches)):
            with no_sync() if left else contextlib.nullcontext():
                with torch.autocast("cuda", torch.bfloat16, enabled=recipe.autocast):
                    loss = recipe.loss(self.model)
                loss.backward()


def allow_integer_histograms() -> None:
    """The experts' router gives `histc` integers, which cudasim does not take."""
    histc = torch.histc
    torch.histc = lambda tensor, **options: histc(tensor.float(), **options)


def _language_model(
    config: Any, dtype: torch.dtype, rows: int, length: int, **training: Any
) -> Recipe:
    config.use_cache = False
    with GPU:
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    text = common.Batches(common.TEXT, 0, GPU).text.to(GPU)

    def loss(wrapped: nn.Module) -> Any:
        starts = torch.randint(len(text) - length, (rows, 1), device=GPU)
        tokens = text[starts + torch.arange(length, device=GPU)]
        return wrapped(input_ids=tokens, labels=tokens).loss

    blocks = model.transformer.h if hasattr(model, "transformer") else model.model.layers
    return Recipe(model.train(), blocks, loss, **training)


def _llama_shape(s: int, layers: int, width: int, inner: int, words: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width // s,
        "intermediate_size": inner // s,
        "vocab_size": words // s,
        "num_attention_heads": width // 128,
        "num_key_value_heads": 8,
        "head_dim": 128 // s,
        "max_position_embeddings": 8192,
    }


def llama_1b(s: int) -> Recipe:
    """Llama 3.2 1B, with autocast, on 8,192 tokens."""
    shape = _llama_shape(s, 16, 2048, 8192, 128256)
    config = transformers.LlamaConfig(**shape, tie_word_embeddings=True)
    return _language_model(config, torch.float32, 4, 2048 // s, autocast=True)


def llama_8b(s: int) -> Recipe:
    """Six layers of Llama 3 8B, each compiled, on 8,192 tokens."""
    config = transformers.LlamaConfig(**_llama_shape(s, 6, 4096, 14336, 32000))
    return _language_model(config, torch.float32, 1, 8192 // s, autocast=True, compiled="blocks")


def gpt2(s: int) -> Recipe:
    """GPT-2 small, compiled whole, on 16,384 tokens."""
    dropouts = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0)
    shape = {"n_embd": 768 // s, "n_head": 12 if s == 1 else 6, "vocab_size": 50304 // s}
    config = transformers.GPT2Config(**shape, **dropouts, n_positions=1024 // s)
    return _language_model(config, torch.float32, 16, 1024 // s, autocast=True, compiled="whole")


def finetune(s: int) -> Recipe:
    """Qwen3 0.6B in bf16, on 4 microbatches of 1,024 tokens. The host is its limit."""
    shape = _llama_shape(s, 28, 1024, 3072, 151936)
    config = transformers.Qwen3Config(**shape, tie_word_embeddings=True)
    return _language_model(config, torch.bfloat16, 1, 1024 // s, microbatches=4)


def checkpointed(s: int) -> Recipe:
    """The 1B model in bf16, with a smaller vocabulary and every layer checkpointed."""
    config = transformers.LlamaConfig(**_llama_shape(s, 16, 2048, 8192, 32000))
    recipe: Any = _language_model(config, torch.bfloat16, 4, 2048 // s)
    recipe.model.gradient_checkpointing_enable()
    return recipe  # type: ignore[no-any-return]


def liger(s: int) -> Recipe:
    """The 1B model in bf16, with a smaller vocabulary and Liger's Triton kernels."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    config = transformers.LlamaConfig(**_llama_shape(s, 16, 2048, 8192, 32000))
    return _language_model(config, torch.bfloat16, 4, 2048 // s)


def moe(s: int) -> Recipe:
    """Four layers of Qwen3-30B-A3B in bf16, with grouped GEMMs, on 8,192 tokens."""
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768 // s}
    config = transformers.Qwen3MoeConfig(**_llama_shape(s, 4, 2048, 6144, 32000) | experts)
    return _language_model(config, torch.bfloat16, 4, 2048 // s)


def resnet(s: int) -> Recipe:
    """ResNet-50, channels last, with autocast, on 256 images."""
    widths = [width // s for width in (256, 512, 1024, 2048)]
    config = transformers.ResNetConfig(embedding_size=64 // s, hidden_sizes=widths)
    config.num_labels = 1000 // s
    config.num_channels = 3 if s == 1 else 1
    model: Any = transformers.ResNetForImageClassification(config)
    side = 224
    if s != 1:  # Three channels cannot shrink so far. Smaller images keep the input's bytes near.
        side, model.resnet.embedder.embedder.convolution.stride = 112, (1, 1)
    model.to(GPU, memory_format=torch.channels_last).train()

    def loss(wrapped: nn.Module) -> Any:
        images = torch.randn(256 // s, side, side, config.num_channels, device=GPU)
        labels = torch.randint(config.num_labels, (len(images),), device=GPU)
        return wrapped(images.permute(0, 3, 1, 2), labels=labels).loss

    sgd = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    return Recipe(model, model.resnet.encoder.stages, loss, autocast=True, optimizer=sgd)


def sixteen_layers(microbatches: int) -> Recipe:
    """A small model of 96 tensors, whose cost is all in its launches."""
    width = 64
    blocks = [
        nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        for _ in range(16)
    ]

    def loss(model: nn.Module) -> Any:
        return model(torch.randn(8, width, device=GPU)).square().mean()

    return Recipe(nn.Sequential(*blocks).to(GPU), blocks, loss, microbatches)


RECIPES = {
    recipe.__name__: recipe
    for recipe in (llama_1b, llama_8b, gpt2, finetune, checkpointed, liger, moe, resnet)
}
