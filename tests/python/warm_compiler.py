"""Importing this pays the compiler's start-up once, before the ranks are forked."""

import torch

with torch.no_grad():  # Autograd's threads would rule out forking.
    torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")(torch.ones(2))
torch._dynamo.reset()
