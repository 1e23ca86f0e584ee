"""One sample of each entry of the installed torch's OpInfo and ModuleInfo databases."""

import copy
import dataclasses
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

_UNINITIALISED = "returns uninitialised memory"
_STORAGE = "reads storage outside its argument, which a JAX array does not have"
_SPARSE = "takes or returns sparse tensors, which JAX arrays cannot hold"
# Entries with no defined answer.
LEFT_OUT = {
    **dict.fromkeys(["empty", "empty_like", "empty_strided", "empty_permuted"], _UNINITIALISED),
    **dict.fromkeys(["new_empty", "new_empty_strided"], _UNINITIALISED),
    "chalf": "returns complex32, which JAX does not have",
    "as_strided.partial_views": _STORAGE,
    **dict.fromkeys(["sparse.sampled_addmm", "sparse.mm.reduce", "to_sparse"], _SPARSE),
}
# Checks for which PyTorch is no reference, by entry, or by entry and layout.
CHECKS_LEFT_OUT = {
    # At a negative offset, it reads outside its argument.
    "_segment_reduce.offsets": ("indices",),
    # Its backward kernel misreads this layout, and disagrees with its own forward mode.
    "module.BatchNorm2d[size_1]": ("grad", "jvp", "jacobian"),
    "module.BatchNorm3d[size_1]": ("grad", "jvp", "jacobian"),
}
# They take the SVD of a nearly diagonal matrix, so rounding decides their complex vectors' phases.
_ARBITRARY_PHASE = ("svd_lowrank", "pca_lowrank")


@dataclasses.dataclass
class Subject:
    """`reference(*tensors)` is plain PyTorch. A module's parameters come first in `tensors`."""

    reference: Callable[..., list[torch.Tensor]]
    tensors: list[torch.Tensor]
    module: torch.nn.Module | None = None
    method: Callable[..., list[torch.Tensor]] | None = None


# From a dtype, a device, and the seed that picks the sample.
Entry = Callable[[torch.dtype, str, int | None], Subject | None]


def entries() -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    for op in op_db:
        name = ".".join(filter(None, (op.name, op.variant_test_name)))
        found[name] = functools.partial(_operator, op, op.op)
        if op.inplace_variant is not None and name not in LEFT_OUT:
            found[f"{name}.inplace"] = functools.partial(_operator, op, op.inplace_variant)
    for info in module_db:
        found[f"module.{info.module_cls.__name__}"] = functools.partial(_module, info)
    return {name: make for name, make in found.items() if name not in LEFT_OUT}


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _with_tensors(tree: Any, tensors: Sequence[torch.Tensor]) -> Any:
    remaining = iter(tensors)
    if isinstance(tree, torch.Tensor):
        return next(remaining)
    leaves, spec = pytree.tree_flatten(tree, is_leaf=lambda item: isinstance(item, torch.Size))
    filled = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    return pytree.tree_unflatten(filled, spec)


def _results(result: Any) -> list[torch.Tensor]:
    return [torch.as_tensor(leaf) for leaf in pytree.tree_leaves(result) if leaf is not None]


def _without_phase(u: torch.Tensor, s: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    """The singular values, and each pair of vectors as its outer product."""
    return [s, u[..., :, None, :] * v[..., None, :, :].conj()]


def _pick(samples: Iterator[Any], seed: int | None, arguments: Callable[[Any], Any]) -> Any:
    """With no seed, the first that has several elements: the very first are often empty or 0-d."""
    if seed is not None:
        # One order for all seeds, so that consecutive ones repeat no sample before they must.
        shuffled = list(samples)
        random.Random(len(shuffled)).shuffle(shuffled)
        return shuffled[seed % len(shuffled)] if shuffled else None
    first = None
    for sample in samples:
        sizes = [tensor.numel() for tensor in _tensors_in(arguments(sample))]
        if sizes and min(sizes) > 0 and max(sizes) > 3:
            return sample
        first = first or sample
    return first


def _dense(tree: Any) -> list[torch.Tensor]:
    return [t.detach().resolve_conj().contiguous().clone() for t in _tensors_in(tree)]


def _operator(
    op: Any, function: Any, dtype: torch.dtype, device: str, seed: int | None
) -> Subject | None:
    if dtype not in op.supported_dtypes(device):
        return None
    torch.manual_seed(0)
    samples = iter(op.sample_inputs(device, dtype))
    sample = _pick(samples, seed, lambda s: (s.input, s.args, s.kwargs))
    if sample is None:
        return None
    arguments = (sample.input, sample.args, sample.kwargs)

    def reference(*tensors: torch.Tensor) -> list[torch.Tensor]:
        first, args, kwargs = _with_tensors(arguments, tensors)
        results = _results(function(first, *args, **kwargs))
        is_phased = dtype.is_complex and op.name in _ARBITRARY_PHASE
        return _without_phase(*results) if is_phased else results

    def seeded(*tensors: torch.Tensor) -> list[torch.Tensor]:
        torch.manual_seed(0)
        return reference(*tensors)

    # The database seeds most random operators itself, but not their in-place variants.
    state = torch.get_rng_state()
    reference(*_dense(arguments))
    draws = not torch.equal(state, torch.get_rng_state())
    return Subject(seeded if draws else reference, _dense(arguments))


def _module(info: Any, dtype: torch.dtype, device: str, seed: int | None) -> Subject | None:
    if dtype not in info.supported_dtypes(device):
        return None
    torch.manual_seed(0)
    samples = info.module_inputs_func(
        info, device=device, dtype=dtype, requires_grad=False, training=False
    )
    sample = _pick(iter(samples), seed, lambda s: (s.forward_input.args, s.forward_input.kwargs))
    made = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    module = made.to(device, dtype).eval()
    arguments = (sample.forward_input.args, sample.forward_input.kwargs)

    def method(bound: Any, *tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = _with_tensors(arguments, tensors)
        return _results(bound(*args, **kwargs))

    method(module, *_dense(arguments))  # Gives a lazy module its weights.
    parameters = dict(module.named_parameters())
    twin = copy.deepcopy(module)

    def reference(*tensors: torch.Tensor) -> list[torch.Tensor]:
        given = dict(zip(parameters, tensors, strict=False))

        def call(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(twin, given, args, kwargs)

        return method(call, *tensors[len(parameters) :])

    return Subject(reference, _dense([[*parameters.values()], arguments]), module, method)
