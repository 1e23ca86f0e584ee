"""What the tests share. They run on whichever device JAX chooses."""

import ctypes
import importlib
import os
import re
import socket
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxtorch_prim._compat.versions import OLDEST
from jaxtorch_prim.ir.spec import Spec
from jaxtorch_prim.tracing.recording import record

DEVICE = torch.device("cuda" if jax.default_backend() == "gpu" else "cpu")


# An error at run time is JaxRuntimeError, which is the first, or ValueError.
AT_ANY_TIME = (RuntimeError, ValueError)


def normal(*shape, seed=0, dtype=np.float32):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def tensor(array, requires_grad=False):
    """A torch copy made through NumPy, so independent of the code under test."""
    return torch.tensor(np.asarray(array), device=DEVICE, requires_grad=requires_grad)


def _numpy(value):
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().resolve_conj().numpy()
    return np.asarray(value)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    """Compares pytrees of JAX, NumPy or torch arrays, shapes included."""

    def compare(path, a, e):
        a, e = _numpy(a), _numpy(e)
        assert a.shape == e.shape, jax.tree_util.keystr(path)
        np.testing.assert_allclose(a, e, rtol, atol, err_msg=jax.tree_util.keystr(path))

    jax.tree.map_with_path(compare, actual, expected)


def lasting_log():
    """Returns a list and its `append`, hidden in C. Tracing restores a list within reach."""
    entries = []
    return entries, ctypes.PYFUNCTYPE(None, ctypes.py_object)(entries.append)


def graph_of(run, *like):
    """The graph of `run(guard, tensors)` on the CPU, for inputs like these tensors."""
    return record(run, [*map(Spec.of, like)], "cpu").require_graph()


def require_library(name):
    """Skips where a new JAX or torch has broken the library. CI then has the oldest pair's run."""
    try:
        return importlib.import_module(name)
    except (ImportError, AttributeError) as error:
        if not re.search(r"'(jax|torch)\.", str(error)) or jax.__version__ == OLDEST["jax"]:
            raise
        pytest.skip(f"{name} does not import: {error}", allow_module_level=True)


def run_python(source, *args, timeout=180, check=True, **options):
    """Runs a program in a process of its own, for what could crash or hang."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def on_cpu(devices):
    return os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return f"127.0.0.1:{spare.getsockname()[1]}"


def run_together(script, *commands, devices):
    """Runs a script once for each list of options, all at once, and returns what they print."""
    processes = [
        subprocess.Popen(
            [sys.executable, script, *options],
            env=on_cpu(devices),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for options in commands
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


class Experts(torch.nn.Module):
    """Sorts rows by their expert, and multiplies all the groups in one operator."""

    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(8, 3)
        self.experts = torch.nn.Parameter(torch.randn(3, 4, 8))

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        order = choice.argsort(stable=True)
        ends = (choice <= torch.arange(3, device=x.device)[:, None]).sum(1, dtype=torch.int32)
        products = torch.nn.functional.grouped_mm(x[order], self.experts.mT, offs=ends)
        return products[order.argsort()] * weight[:, None]
