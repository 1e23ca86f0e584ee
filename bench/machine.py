"""The versions and hardware that a result was measured on."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax
import torch

import jaxtorch_prim
from bench.case import DEVICE


def describe() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "jaxtorch_prim": jaxtorch_prim.__version__}
    for name in ("jax", "jaxlib", "torch", "triton", "wrap-torch2jax", "torchax", "tojax"):
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = {
        "device": DEVICE.type,
        "gpu": jax.devices()[0].device_kind if DEVICE.type == "cuda" else None,
        "cpu": model.group(1) if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "torch_threads": torch.get_num_threads(),
        "load_at_start": os.getloadavg()[0],
    }
    return {"versions": versions, "hardware": hardware}
