"""What the examples share: a small GPT, real text to train it on, and the process group."""

import argparse
import hashlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

VOCABULARY = 256
TEXT = Path(__file__).resolve().parents[2] / "LICENSE"


class Block(nn.Module):
    def __init__(self, width: int, head_width: int) -> None:
        super().__init__()
        self.head_width = head_width
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (
            layer(h).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return cast(Tensor, x + self.down(F.gelu(self.up(self.mlp_norm(x)))))


class GPT(nn.Module):
    """Predicts the next byte."""

    def __init__(self, width: int = 32, depth: int = 2, context: int = 32, heads: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.position = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, width // heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.position(
            torch.arange(tokens.size(1), device=tokens.device)
        )
        for block in self.blocks:
            x = block(x)
        return cast(Tensor, self.head(self.norm(x)))


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class Batches:
    """Random excerpts of a text. Ranks that must see the same data pass the same `seed`."""

    def __init__(self, path: Path, seed: int, device: torch.device, context: int = 32) -> None:
        self.text = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8).long()
        if len(self.text) <= context + 1:
            sys.exit(f"{path} has {len(self.text)} bytes, but training needs over {context + 1}")
        self.random = torch.Generator().manual_seed(seed)
        self.device = device
        self.context = context

    def next(self, size: int = 4) -> tuple[Tensor, Tensor]:
        starts = torch.randint(len(self.text) - self.context - 1, (size, 1), generator=self.random)
        tokens = self.text[starts + torch.arange(self.context + 1)].to(self.device)
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--steps", type=int, default=60)
    options.add_argument("--text", type=Path, default=TEXT, help="the file to train on")
    return options


def join_job() -> torch.device:
    """Starts NCCL if every rank of this node has a GPU, and else gloo."""
    torch.manual_seed(0)
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", "1")):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def own_card(device: torch.device) -> str | None:
    """This rank's entry of CUDA_VISIBLE_DEVICES. On a CPU, the rank pretends to have that card."""
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    card = dict(enumerate(cards)).get(int(os.environ.get("LOCAL_RANK", "0"))) or None
    if card is not None and device.type == "cpu":
        os.environ["SDCWATCH_DEVICE_ID"] = card
    return card


def leave_job(weights: Iterable[Tensor], loss: float) -> None:
    """Prints a hash of this rank's weights, which is the same with and without sdcwatch."""
    digest = hashlib.sha256()
    for weight in weights:
        local = weight.to_local() if isinstance(weight, DTensor) else weight
        digest.update(local.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    line = f"rank {dist.get_rank()}: loss {loss:.3f}, weights {digest.hexdigest()[:16]}\n"
    print(line, end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
