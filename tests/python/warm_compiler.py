"""Importing this pays the compiler's start-up once, before the ranks are forked."""

import torch

torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")(torch.ones(2)).sum().backward()
torch._dynamo.reset()
