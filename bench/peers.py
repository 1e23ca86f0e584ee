"""`torch.compile`, and the other bridges that call a torch function from JAX.

A bridge takes a function of tensors and example tensors, and gives a function of arrays. Results
may be one tensor or a tuple of them.
"""

import importlib.util
import os
import sysconfig
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental.buffer_callback import buffer_callback as jax_buffer_callback

from bench.case import DEVICE, Unavailable

Function = Callable[..., Any]

TORCH2JAX = "torch2jax"


def torch_compile(function: Function, *, sizes_vary: bool = False) -> Function:
    """For one contender of a case, since it discards what was compiled before."""
    # After eight compilations of one piece of code, torch would run it uncompiled.
    torch.compiler.reset()
    return torch.compile(function, dynamic=None if sizes_vary else False)


def torch2jax(function: Function, *examples: torch.Tensor, **options: Any) -> Function:
    if importlib.util.find_spec("wrap_torch2jax") is None:
        raise Unavailable("it is not installed (`pip install wrap-torch2jax==0.9.0 ninja`)")
    # It builds an extension on first use, with a ninja that an inactive environment hides.
    scripts = sysconfig.get_path("scripts")
    if scripts not in os.environ["PATH"].split(os.pathsep):
        os.environ["PATH"] += os.pathsep + scripts
    import wrap_torch2jax

    return wrap_torch2jax.torch2jax(function, *examples, **{"depth": 0} | options)


def pure_callback(function: Function, *examples: torch.Tensor, **options: Any) -> Function:
    # JAX's arrays are read-only, and nothing here writes to them.
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")

    def callback(*arrays: Any) -> Any:
        results = function(*[torch.from_numpy(np.asarray(x)).to(DEVICE) for x in arrays])
        if isinstance(results, tuple):
            return tuple(result.numpy(force=True) for result in results)
        return results.numpy(force=True)

    shapes = _result_shapes(function, examples)
    return lambda *arrays: jax.pure_callback(callback, shapes, *arrays, **options)


def buffer_callback(function: Function, *examples: torch.Tensor, **options: Any) -> Function:
    def on_host(context: Any, outputs: Any, *inputs: Any) -> None:
        results = function(*map(torch.from_dlpack, inputs))
        if not isinstance(results, tuple):
            outputs, results = (outputs,), (results,)
        for output, result in zip(outputs, results, strict=True):
            torch.from_dlpack(output).copy_(result)

    def on_stream(context: Any, *buffers: Any) -> None:
        with torch.cuda.stream(torch.cuda.get_stream_from_external(context.stream)):
            on_host(context, *buffers)

    callback = on_stream if DEVICE.type == "cuda" else on_host
    return jax_buffer_callback(callback, _result_shapes(function, examples), **options)


CALLBACKS = {"jax.pure_callback": pure_callback, "buffer_callback": buffer_callback}
ALL = {TORCH2JAX: torch2jax, **CALLBACKS}


def differentiable(bridge: Function, function: Function, *examples: torch.Tensor) -> Function:
    """In all but the first argument.

    A callback keeps nothing between calls, so its backward pass repeats the forward one.
    """

    def pull_back(cotangent: torch.Tensor, x: torch.Tensor, *weights: torch.Tensor) -> Any:
        leaves = [tensor.detach().requires_grad_() for tensor in weights]
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(function(x, *leaves), leaves, cotangent)

    forward = bridge(function, *examples)
    backward = bridge(pull_back, function(*examples), *examples)
    wrapped = jax.custom_vjp(lambda *arrays: forward(*arrays))
    wrapped.defvjp(
        lambda *arrays: (forward(*arrays), arrays),
        lambda arrays, cotangent: (None, *backward(cotangent, *arrays)),
    )
    return wrapped


def with_weights_as_arguments(module: torch.nn.Module) -> tuple[Function, list[torch.Tensor]]:
    """A function of the input and then the parameters, and those parameters."""
    weights = {name: tensor.detach() for name, tensor in module.named_parameters()}

    def function(x: torch.Tensor, *values: torch.Tensor) -> torch.Tensor:
        given = dict(zip(weights, values, strict=True))
        # The models here tie no weights, and looking for ties takes time.
        return torch.func.functional_call(module, given, (x,), tie_weights=False)

    return function, list(weights.values())


def _result_shapes(function: Function, examples: tuple[torch.Tensor, ...]) -> Any:
    return jax.tree.map(lambda t: jax.ShapeDtypeStruct(t.shape, np.float32), function(*examples))
