"""Generates training scripts from seeds. In each, one rank does something of its own."""

import random
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sdcwatch

RANKS = 4
STEPS = 14
WIDTH = 8


class Lion(torch.optim.Optimizer):
    """An optimizer that sdcwatch knows nothing of, with one norm over all gradients."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 1e-3, "beta": 0.9, "weight_decay": 0.01})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        trained = [weight for weight in group["params"] if weight.grad is not None]
        norm = 1 + sum(weight.grad.square().sum() for weight in trained)
        for weight in trained:
            mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
            mean.lerp_(weight.grad / norm, 1 - group["beta"])
            weight.sub_(mean.tanh() + group["weight_decay"] * weight, alpha=group["lr"])


OPTIMIZERS = {
    "SGD": lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9, weight_decay=0.01),
    "AdamW": lambda weights: torch.optim.AdamW(weights, foreach=False),
    "AdamW foreach": lambda weights: torch.optim.AdamW(weights, foreach=True),
    "Adam fused": lambda weights: torch.optim.Adam(weights, weight_decay=0.01, fused=True),
    "RMSprop": lambda weights: torch.optim.RMSprop(weights, 1e-3, momentum=0.5),
    "Lion": Lion,
}
REDUCTIONS = ("DDP", "DDP views", "DDP accumulating", "each gradient", "flat", "flat, then new")
HABITS = ("clips", "schedules", "checkpoints", "freezes", "keeps gradients", "takes turns")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scale = 1.0

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x * self.scale)))


class Model(nn.ModuleList):
    checkpoints = False

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return x


@dataclass
class Plan:
    seed: int
    deed: str
    optimizer: str
    reduction: str
    habits: set[str]
    actor: int
    step: int
    repeats: bool
    victim: int
    flip_step: int

    @classmethod
    def draw(cls, seed, **fixed):
        """Successive seeds go through all the deeds."""
        chance = random.Random(seed)
        drawn = {
            "deed": DEEDS[seed % len(DEEDS)],
            "optimizer": chance.choice(sorted(OPTIMIZERS)),
            "reduction": chance.choice(REDUCTIONS),
            "habits": {habit for habit in HABITS if chance.random() < 0.3},
            "actor": chance.randrange(RANKS),
            "step": chance.randrange(4, 10),
            "repeats": chance.random() < 0.3,
            "victim": chance.randrange(RANKS),
            "flip_step": chance.randrange(4, 10),
        }
        return cls(seed, **drawn | fixed)


class Script:
    """A deed is a method whose name starts with the point of a step at which it is done."""

    def __init__(self, plan):
        self.plan = plan
        self.chance = random.Random(plan.seed)
        torch.manual_seed(plan.seed)
        self.net = self.model = Model([Block(), Block()])
        self.net.checkpoints = "checkpoints" in plan.habits or plan.deed.startswith("midway")
        self.net[0].up.requires_grad_("freezes" not in plan.habits)
        self.trained = [weight for weight in self.net.parameters() if weight.requires_grad]
        self.weight = self.chance.choice(self.trained)
        self.optimizer = OPTIMIZERS[plan.optimizer](self.trained)
        if plan.reduction.startswith("DDP"):
            views = plan.reduction == "DDP views"
            self.model = DistributedDataParallel(self.net, gradient_as_bucket_view=views)
        self.data = torch.Generator().manual_seed(plan.seed * RANKS + dist.get_rank())
        self.max_norm = 0.05
        self.skips = False

    def run(self, out, flips):
        """Returns the tensors' bytes at the end, and the name of the one that a flip is for."""
        plan, struck = self.plan, None
        turns = {"state_bytes_per_step": 1024} if "takes turns" in plan.habits else {}
        with sdcwatch.watch(self.model, self.optimizer, out=out, captures=False, **turns):
            for self.step in range(STEPS):
                if self.step == plan.flip_step:
                    struck = self.flip(flips and dist.get_rank() == plan.victim)
                self.train()
        return {name: t.detach().numpy().tobytes() for name, t in self.tensors().items()}, struck

    def tensors(self):
        found = dict(self.net.named_parameters())
        for name, weight in list(found.items()) if self.plan.optimizer != "Lion" else ():
            state = self.optimizer.state.get(weight, {})
            found |= {f"{name}:{key}": value for key, value in state.items() if value.dim()}
        return found

    def flip(self, is_real):
        """Through NumPy, so that torch runs no op."""
        chance = random.Random(-self.plan.seed)
        name, tensor = chance.choice(sorted(self.tensors().items()))
        bits = tensor.detach().numpy().reshape(-1).view(np.int32)
        bits[chance.randrange(len(bits))] ^= is_real << chance.randrange(8, 24)
        return name

    def train(self):
        self.at("before")
        if self.plan.reduction == "DDP accumulating":
            with self.model.no_sync():
                self.loss().backward()
        loss = self.loss()
        self.at("midway")
        loss.backward()
        self.reduce()
        self.at("reduced")
        if self.plan.deed == "before_drawing_a_number":
            for weight in self.trained:
                weight.grad.add_(torch.randn_like(weight), alpha=1e-3)
        if "clips" in self.plan.habits or self.plan.deed == "reduced_clipping_harder":
            nn.utils.clip_grad_norm_(self.trained, self.max_norm)
        if not self.skips:
            self.optimizer.step()
        self.skips = False
        self.optimizer.zero_grad(set_to_none="keeps gradients" not in self.plan.habits)
        if "schedules" in self.plan.habits:
            self.optimizer.param_groups[0]["lr"] *= 0.95

    def loss(self):
        x = torch.randn(4, WIDTH, generator=self.data)
        return (self.model(x) - x.roll(1, 1)).square().mean()

    def reduce(self):
        if self.plan.reduction == "each gradient":
            for weight in self.trained:
                dist.all_reduce(weight.grad)
                weight.grad /= RANKS
        elif self.plan.reduction.startswith("flat"):
            flat = torch.cat([weight.grad.flatten() for weight in self.trained])
            dist.all_reduce(flat)
            parts = flat.split([weight.numel() for weight in self.trained])
            for weight, part in zip(self.trained, parts, strict=True):
                if self.plan.reduction == "flat":
                    weight.grad.copy_(part.view_as(weight))
                else:
                    weight.grad = part.view_as(weight) / RANKS

    def at(self, point):
        plan = self.plan
        is_due = self.step == plan.step or (plan.repeats and self.step > plan.step)
        if is_due and dist.get_rank() == plan.actor and plan.deed.startswith(point):
            with torch.no_grad():
                getattr(self, plan.deed)()

    def before_clamping(self):
        self.weight.data.clamp_(-0.01, 0.01)

    def before_pruning(self):
        self.weight[self.weight.abs() < self.weight.abs().max()] = 0

    def before_initialising(self):
        nn.init.normal_(self.weight, std=0.1)

    def before_merging_an_adapter(self):
        layer = self.net[0].up
        adapter = torch.randn(WIDTH, 2) @ torch.randn(2, WIDTH)
        layer.weight.data += adapter
        layer.weight.data -= adapter

    def before_casting(self):
        """`Module.to` would cost DDP its hooks."""
        for weight in self.net.parameters():
            weight.data = weight.data.bfloat16().float()

    def before_assigning(self):
        self.weight.data = self.weight.data * 0.5

    def before_loading(self):
        self.net.load_state_dict({k: v.half() for k, v in self.net.state_dict().items()})

    def before_swapping(self):
        kept = [weight.clone() for weight in self.trained]
        torch._foreach_mul_(self.trained, 0.5)
        torch._foreach_copy_(self.trained, kept)

    def before_writing_to_out(self):
        torch.mul(self.weight.data.clone(), 0.9, out=self.weight.data)

    def before_evaluating(self):
        self.net(torch.ones(3, WIDTH))

    def before_drawing_a_number(self):
        """All ranks add noise to their gradients, from generators that were in step."""
        torch.rand(1)

    def before_changing_a_setting(self):
        [group] = self.optimizer.param_groups
        keys = ("lr", "weight_decay", "eps", "momentum", "alpha", "beta", "betas", "maximize")
        key = self.chance.choice([key for key in keys if key in group])
        others = {"betas": (0.8, 0.9), "maximize": True}
        group[key] = others[key] if key in others else 0.9 * group[key] + 1e-3

    def before_editing_state(self):
        state = self.optimizer.state[self.weight]
        state[self.chance.choice(sorted(state))].data.mul_(2)

    def before_replacing_state(self):
        state = self.optimizer.state[self.weight]
        key = self.chance.choice(sorted(state))
        state[key] = state[key] * 2

    def before_clearing_state(self):
        self.optimizer.state.clear()

    def before_hooking_the_step(self):
        self.optimizer.register_step_post_hook(lambda *_: self.weight.data.mul_(0.99))

    def midway_changing_a_constant(self):
        self.net[1].scale *= 0.5

    def reduced_skipping_the_update(self):
        self.skips = self.step == self.plan.step

    def reduced_dropping_the_batch(self):
        self.optimizer.zero_grad(set_to_none=self.chance.random() < 0.5)

    def reduced_dropping_a_gradient(self):
        self.weight.grad = None

    def reduced_scaling_a_gradient(self):
        self.weight.grad.data.mul_(3)

    def reduced_replacing_a_gradient(self):
        self.weight.grad = self.chance.choice([torch.neg, torch.ones_like])(self.weight.grad)

    def reduced_adding_noise(self):
        self.weight.grad += torch.randn_like(self.weight)

    def reduced_clipping_harder(self):
        self.max_norm = 0.01


DEEDS = [name for name in vars(Script) if name.startswith(("before_", "midway_", "reduced_"))]


def run_all(plans, out, flips):
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    return [Script(plan).run(out / str(plan.seed), flips) for plan in plans]
