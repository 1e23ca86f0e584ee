"""Values for what a meta model's checkpoint never holds, such as a rotary layer's frequencies.

They are computed as `from_pretrained` computes them, and are kept beside the user's module.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from jaxtorch_prim._compat import hugging_face
from jaxtorch_prim._compat.torch_modes import clean_thread_state
from jaxtorch_prim._compat.torch_modules import buffer_table
from jaxtorch_prim.checkpoints.scratch import scratch_copy
from jaxtorch_prim.modules import weights
from jaxtorch_prim.modules.absent import COMPUTED


def compute_unsaved(module: nn.Module) -> None:
    """Fills `COMPUTED` for a module and its parts."""
    for part in module.modules():
        # Older checkpoints lack batch norm's counter, and torch then starts it at zero.
        counter = dict(buffer_table(part).items()).get("num_batches_tracked")
        if counter is not None and counter.is_meta and counter not in COMPUTED:
            COMPUTED[counter] = torch.zeros_like(counter, device="cpu")
        if hugging_face.is_transformers_model(part):
            _compute(part, _initialised)
        elif hugging_face.is_diffusers_model(part):
            _compute(part, _rebuilt)


def _compute(module: nn.Module, compute: Callable[..., dict[str, torch.Tensor]]) -> None:
    optional = hugging_face.ignored_keys(module, "missing")
    needed = {
        name: place.tensor
        for name, place in weights.places(module).items()
        if place.tensor.is_meta and len(place.aliases) == 1 and place.tensor not in COMPUTED
        if not place.is_saved or any(re.search(pattern, name) for pattern in optional)
    }
    if needed:
        with clean_thread_state(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            values = compute(module, needed)
        for name, tensor in needed.items():
            COMPUTED[tensor] = values.get(name)


def _initialised(model: nn.Module, needed: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Runs the model's own initialisation twice, on other memory and other random numbers.

    A weight that comes out the same both times was written, and is not random.
    """
    first, second = (_initialise_once(model, needed, filling) for filling in (0, 1))
    return {name: tensor for name, tensor in first.items() if torch.equal(tensor, second[name])}


def _initialise_once(
    model: nn.Module, needed: Mapping[str, torch.Tensor], filling: int
) -> dict[str, torch.Tensor]:
    wanted = set(map(id, needed.values()))

    def replace(tensor: torch.Tensor) -> torch.Tensor:
        device = "cpu" if id(tensor) in wanted else "meta"
        made = torch.full(tensor.shape, filling, dtype=tensor.dtype, device=device)
        return nn.Parameter(made, False) if isinstance(tensor, nn.Parameter) else made

    copy = scratch_copy(model, replace)
    # A weight is filled by its own layer or by one above. Inner layers go first, as in the library.
    paths = {".".join(n.split(".")[:depth]) for n in needed for depth in range(n.count(".") + 1)}
    for path in sorted(paths, key=len, reverse=True):
        words = path.split(".")
        above = (copy.get_submodule(".".join(words[:n])) for n in range(len(words), -1, -1))
        owner = next(filter(hugging_face.is_transformers_model, above))
        # What it cannot fill stays without values, and using that is an error that names it.
        with contextlib.suppress(Exception):
            hugging_face.initialise(owner, copy.get_submodule(path))
    places = weights.places(copy)
    found = {name: places[name].tensor.detach() for name in needed}
    return {name: x for name, x in found.items() if not x.is_meta and x.shape == needed[name].shape}


def _rebuilt(model: Any, needed: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Diffusers computes them in its constructors, so this builds the model with no parameters."""
    try:
        with _parameters_on_meta():
            built = dict(type(model).from_config(model.config).named_buffers())
    except Exception:  # As above. A subclass's constructor may take other arguments.
        return {}
    found = {name: built[name].to(x.dtype) for name, x in needed.items() if name in built}
    return {name: x for name, x in found.items() if x.shape == needed[name].shape}


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
