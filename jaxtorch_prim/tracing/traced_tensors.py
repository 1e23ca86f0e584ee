"""The tensors that the user's code gets in a recording, and how an operator makes new ones.

They have a type and a storage, and no values. Torch's fake kernels do not run on them directly.
`infer` runs one on stand-ins, and notes its effect as an `Outcome`. That depends on the operands'
types alone, so it can be applied again without the kernel.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from jaxtorch_prim._compat import torch_fakes
from jaxtorch_prim._compat.torch_tensors import is_zero_tensor, storage_id
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.ir.formulas import Formula
from jaxtorch_prim.ir.graph import Value
from jaxtorch_prim.ir.sizes import contiguous_strides, same_sizes, span, symbols_in
from jaxtorch_prim.ir.trees import leaves, map_leaves, with_leaves
from jaxtorch_prim.tracing.quirks import probing
from jaxtorch_prim.tracing.symbolic_numbers import Questions, SizeNode, for_torch, symbolic

NOT_STRIDED = "it uses a sparse, nested or quantized tensor"


@dataclasses.dataclass(frozen=True, eq=False)
class TensorType:
    """All that a kernel can see of a tensor, except for its values. Any size may be a symbol.

    Types compare by identity, which is quick. `of` and `new` return one object for equal types
    whose sizes are numbers, as long as they remember it.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    storage_bytes: int
    # Torch conjugates, negates and fills with zeros lazily, by setting a flag.
    is_conj: bool = False
    is_neg: bool = False
    is_zero: bool = False

    @property
    def sizes(self) -> tuple[int, ...]:
        return *self.shape, *self.strides, self.offset, self.storage_bytes

    @functools.cached_property
    def has_formulas(self) -> bool:
        return Formula in map(type, self.sizes)

    def laid_out(self, shape: Any, strides: Any, offset: Any, storage_bytes: Any) -> "TensorType":
        flags = self.is_conj, self.is_neg, self.is_zero
        return _interned(shape, strides, offset, self.dtype, self.device, storage_bytes, *flags)

    @staticmethod
    def of(
        tensor: torch.Tensor, device: torch.device | None = None, is_zero: bool = False
    ) -> "TensorType":
        if not is_strided(tensor):
            raise TracingError(NOT_STRIDED)
        return _interned(
            tuple(tensor.shape),
            tensor.stride(),
            tensor.storage_offset(),
            tensor.dtype,
            device or torch_fakes.fake_device(tensor),
            tensor.untyped_storage().nbytes(),
            tensor.is_conj(),
            tensor.is_neg(),
            is_zero or is_zero_tensor(tensor),
        )

    @staticmethod
    def new(
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> "TensorType":
        """Returns the type of a tensor that has a storage to itself. By default it is row-major."""
        if Formula not in map(type, shape):
            shape = torch.Size(shape)  # So that no NumPy integer is remembered for a Python one.
        strides = contiguous_strides(shape) if strides is None else tuple(strides)
        size = span(shape, strides, 0) * dtype.itemsize
        return _interned(tuple(shape), strides, 0, dtype, device, size, False, False, False)


_remembered = functools.lru_cache(maxsize=1 << 14)(TensorType)


def _interned(*fields: Any) -> TensorType:
    try:
        return _remembered(*fields)
    except TypeError:  # A symbol has no hash.
        return TensorType(*fields)


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


class TracedTensor(torch_fakes.WrapperFake):
    """Make one with `new_traced`. Views share a storage, as real ones do."""

    __slots__ = "graph_storage", "graph_value", "tensor_type"
    tensor_type: TensorType
    # The `storage` of its Values, which its views have too.
    graph_storage: object
    # None if no recorder has seen it being made.
    graph_value: Value | None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Runs where no recorder takes the call, such as on another thread."""
        if not all(issubclass(kind, TracedTensor) for kind in types):
            return NotImplemented  # Another subclass unwraps itself, and a recorder sees the rest.
        outcome = infer(lambda *call: run_fake_kernel(op, *call), args, kwargs or {})
        return outcome.apply(leaves((args, kwargs), TracedTensor))

    def item(self) -> Any:
        return _like_python(torch.Tensor.item(self))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TracingError("it copies or pickles a tensor's memory (use clone instead)")

    def __deepcopy__(self, memo: object) -> NoReturn:
        self.__reduce_ex__(None)

    def _assign_data(self, data: torch.Tensor) -> None:
        """No operator reports this assignment, so the tensor may no longer match its Value."""
        before = storage_id(self), self.tensor_type
        torch.Tensor.data.__set__(self, data)  # type: ignore[attr-defined]
        self.tensor_type = TensorType.of(self)
        if (storage_id(self), self.tensor_type) != before:
            self.graph_value = None

    data = property(torch.Tensor.data.__get__, _assign_data)  # type: ignore[attr-defined]


def _like_python(number: Any) -> Any:
    node = getattr(number, "node", None)
    return symbolic(node.questions, node.number) if type(node) is SizeNode else number


def _giving_numbers(method: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        found = method(*args, **kwargs)
        is_several = isinstance(found, tuple)
        return type(found)(map(_like_python, found)) if is_several else _like_python(found)

    return wrapped


class VaryingTensor(TracedTensor):
    """One whose type has formulas. The code gets them as numbers that behave like Python's."""

    __slots__ = ()
    shape = property(_giving_numbers(torch.Tensor.size))
    size = _giving_numbers(torch.Tensor.size)
    stride = _giving_numbers(torch.Tensor.stride)
    numel = nelement = _giving_numbers(torch.Tensor.numel)


def new_traced(
    like: TensorType, base: TracedTensor | None = None, questions: Questions | None = None
) -> TracedTensor:
    """Returns a tensor in `base`'s storage, or else in a new one. Formulas need `questions`."""
    if questions is not None and like.has_formulas:
        sizes = map_leaves(
            functools.partial(for_torch, questions),
            (like.shape, like.strides, like.offset, like.storage_bytes),
            Formula,
        )
        tensor = torch_fakes.new_wrapper(VaryingTensor, like.laid_out(*sizes), base)
    else:
        tensor = torch_fakes.new_wrapper(TracedTensor, like, base)
    tensor.tensor_type, tensor.graph_value = like, None
    tensor.graph_storage = object() if base is None else base.graph_storage
    return tensor


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    """One tensor in a result. `source` counts through the operands, and then the new tensors."""

    # None if it is the source itself, as an in-place operator's result is.
    tensor_type: TensorType | None
    # The tensor whose storage it shares. None if it has a new one.
    source: int | None


@dataclasses.dataclass(frozen=True, slots=True)
class Outcome:
    """What one call does to tensors of given types."""

    # The call's result, with a `Result` for each tensor.
    result: Any
    # By position, the operands whose layout it changes, as `resize_` and `t_` do.
    new_layouts: dict[int, TensorType]

    def apply(self, operands: list[TracedTensor], questions: Questions | None = None) -> Any:
        """Returns the call's result for these operands."""
        for position, like in self.new_layouts.items():
            torch_fakes.set_layout(operands[position], like)
            operands[position].tensor_type = like
        tensors = operands.copy()

        def made(result: Result) -> TracedTensor | None:
            source = None if result.source is None else tensors[result.source]
            if result.tensor_type is None:
                return source
            tensors.append(new_traced(result.tensor_type, source, questions))
            return tensors[-1]

        return map_leaves(made, self.result, Result)


def run_fake_kernel(op: Any, args: Any, kwargs: dict[str, Any], fake_mode: Any) -> Any:
    """Where an operator has no fake kernel, torch runs the real one on zeros. We check those."""
    is_on_gpu = any(tensor.is_cuda for tensor in leaves((args, kwargs), torch.Tensor))
    if is_on_gpu and op.namespace == "aten" and fake_mode.shape_env is None:
        try:
            with torch_fakes.without_real_kernels(fake_mode), fake_mode:
                return op(*args, **kwargs)
        except torch_fakes.NoFakeKernel:
            probing.check_zeros(op, args, kwargs)
    with fake_mode:
        return op(*args, **kwargs)


def symbols_of_call(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Returns the symbols among the arguments, and in the tensors' layouts."""
    layouts = [tensor.tensor_type.sizes for tensor in leaves((args, kwargs), TracedTensor)]
    return symbols_in((args, kwargs, layouts))


def infer(kernel: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Outcome:
    """Calls `kernel(args, kwargs, fake_mode)`, with one of torch's fake tensors for each operand.

    Each has a storage of its own, so the outcome holds however the real operands alias.
    """
    types = [tensor.tensor_type for tensor in leaves((args, kwargs), TracedTensor)]
    with torch_fakes.fake_mode_for(symbols_of_call(args, kwargs)) as fake_mode:
        fakes = [torch_fakes.new_fake(fake_mode, like) for like in types]
        result = kernel(*with_leaves((args, kwargs), fakes, TracedTensor), fake_mode)
    new_layouts = {}
    for position, (fake, like) in enumerate(zip(fakes, types, strict=True)):
        layout: Any = *fake.shape, *fake.stride(), fake.storage_offset()
        if not same_sizes(layout, like.sizes[:-1]):
            new_layouts[position] = TensorType.of(fake)

    def noted(tensor: torch.Tensor) -> Result:
        for position, fake in enumerate(fakes):
            if tensor is fake:
                return Result(None, position)
        storages = [*map(storage_id, fakes)]
        source = storages.index(storage_id(tensor)) if storage_id(tensor) in storages else None
        types.append(TensorType.of(tensor, is_zero=source is not None and types[source].is_zero))
        fakes.append(tensor)
        return Result(types[-1], source)

    return Outcome(map_leaves(noted, result, torch.Tensor), new_layouts)
