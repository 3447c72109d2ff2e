"""Finds the device that a name stands for."""

import os
import re
import socket
from typing import Any

import torch

from .._capture.tensor_file import CaptureError

_GPU = re.compile(r"cuda(:\d+)?|(GPU|MIG)-.*|[0-9A-Fa-f]+:[0-9A-Fa-f]+:[0-9A-Fa-f]+\.\d")


def open_device(name: str) -> tuple[torch.device, dict[str, Any]]:
    """Selects the named device, and returns it with its identity for a trace.

    A name that is no GPU's is a label for this host's CPU, as SDCWATCH_DEVICE_ID gives one.
    """
    node = (os.environ.get(v, "").strip() for v in ("SDCWATCH_NODE_ID", "SLURMD_NODENAME"))
    identity: dict[str, Any] = {"node_id": next(filter(None, node), socket.gethostname())}
    if not _GPU.fullmatch(name):
        identity |= {"gpu_uuid": "" if name == "cpu" else name, "pci_address": "", "neighbours": []}
        device = torch.device("cpu")
    else:
        gpus = [_names_of(index) for index in range(torch.cuda.device_count())]
        wanted = "cuda:0" if name == "cuda" else name.lower().replace("mig-", "gpu-")
        index = next((i for i, gpu in enumerate(gpus) if wanted in map(str.lower, gpu)), None)
        if index is None:
            seen = ", ".join(uuid for _, uuid, _ in gpus) or "none"
            raise CaptureError(f"node {identity['node_id']} has no GPU {name}; torch sees {seen}")
        identity |= {"gpu_uuid": gpus[index][1], "pci_address": gpus[index][2]}
        identity["neighbours"] = [gpu[1] for gpu in gpus if gpu != gpus[index]]
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    os.environ["SDCWATCH_DEVICE_ID"] = identity["gpu_uuid"]  # A factory's drill may read it.
    return device, identity


def _names_of(index: int) -> tuple[str, str, str]:
    gpu = torch.cuda.get_device_properties(index)
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    return f"cuda:{index}", f"GPU-{gpu.uuid}", address.upper()
