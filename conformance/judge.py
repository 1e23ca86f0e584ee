"""Puts one subject's questions to the backends, and judges the answers."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from conformance.checks import CHECKS, Question, Tensors
from conformance.layouts import PLAIN, PLAIN_ONLY, relaid
from conformance.subjects import CHECKS_LEFT_OUT, Subject, entries
from jaxtorch_prim import errors, make_primitive
from jaxtorch_prim.runtime.handler import TARGET_NAME

BACKENDS = ("auto", "eager", "graph", "xla")
# Inductor is judged in groups, by inductor.py.
ALL_BACKENDS = (*BACKENDS, "inductor")
DTYPES = ("float32", "float64", "complex64")
# These run only when asked for.
EXACT_DTYPES = ("int64", "int16", "uint8", "bool")
# A refusal is one of jaxtorch_prim's own errors. Any other error is a crash.
RIGHT, REFUSED, CRASHED, WRONG = "right", "refused", "crashed", "wrong"
# The answer is right, but PyTorch's kernels gave it in place of Inductor's compiled code.
REPLAYED = "replayed"
# The checks for which custom calls are counted.
INLINED_CHECKS = ("value", "grad")

# Relative to each element, and again to the largest one.
_TOLERANCES = {"single": (1e-3, 1e-4), "double": (1e-7, 1e-9)}
_entries = functools.cache(entries)


class Verdict(NamedTuple):
    name: str
    dtype: str
    check: str
    backend: str
    outcome: str
    detail: str
    # The operators that stayed custom calls on backend="xla", where those are counted.
    left: tuple[str, ...] | None = None


# A share of the run, for one of its processes.
Task = Callable[[], Iterator[Verdict]]


class Sample(NamedTuple):
    """One entry's subject, and the checks to which PyTorch has an answer. `value` is among them."""

    name: str
    subject: Subject
    questions: dict[str, Question]


@contextlib.contextmanager
def settings_for(dtype: str) -> Iterator[None]:
    with warnings.catch_warnings(), jax.enable_x64(dtype == "float64"):
        warnings.simplefilter("ignore")
        yield


def sample_of(
    entry: str, dtype: str, checks: Sequence[str], seed: int | None, layout: str
) -> Sample | None:
    """None if the entry has no sample that PyTorch can run in this dtype and layout."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    try:
        subject = _entries()[entry](getattr(torch, dtype), device, seed)
    except Exception:  # PyTorch cannot build or run this sample in this dtype.
        return None
    if subject is None or (layout != PLAIN and entry in PLAIN_ONLY):
        return None
    if (subject := relaid(subject, layout)) is None:
        return None
    name = entry if layout == PLAIN else f"{entry}[{layout}]"
    left_out = CHECKS_LEFT_OUT.get(name) or CHECKS_LEFT_OUT.get(entry, ())
    questions = {}
    for check in dict.fromkeys(["value", *checks]):
        if check not in left_out:
            with contextlib.suppress(Exception):  # PyTorch has no answer to compare with.
                questions[check] = CHECKS[check](subject)
    return Sample(name, subject, questions) if "value" in questions else None


def judge(
    name: str,
    dtype: str,
    backends: Sequence[str] = BACKENDS,
    checks: Sequence[str] = tuple(CHECKS),
    seed: int | None = None,
    layout: str = PLAIN,
) -> Iterator[Verdict]:
    with settings_for(dtype):
        if (sample := sample_of(name, dtype, checks, seed, layout)) is None:
            return
        name, subject, questions = sample
        for backend in backends:
            f = _wrapped(subject, backend, questions["value"])
            for check in filter(questions.__contains__, checks):
                question = questions[check]
                # One function for both uses, so that JAX traces and lowers it once.
                asked = question.ask(f)
                question = question._replace(ask=lambda _, asked=asked: asked)  # type: ignore[misc]
                verdict = Verdict(name, dtype, check, backend, *outcome(f, question, dtype))
                if backend == "xla" and check in INLINED_CHECKS and layout == PLAIN:
                    is_right = verdict.outcome == RIGHT
                    verdict = verdict._replace(
                        left=_left_to_libtorch(f, question) if is_right else ()
                    )
                yield verdict


def run_in_worker(task: Task) -> list[Verdict]:
    torch.set_num_threads(1)
    return list(task())


def host(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().clone()
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy().astype(jax.numpy.bfloat16)
    return tensor.numpy(force=True)


def _wrapped(subject: Subject, backend: str, value: Question) -> Callable[..., Any]:
    def wrap(**options: Any) -> Callable[..., Any]:
        # LAPACK's pivots have to stay int32.
        options["widen_ints"] = all(tensor.dtype != torch.int32 for tensor in subject.tensors)
        if subject.module is None:
            return make_primitive(subject.reference, backend=backend, **options)
        f = make_primitive(subject.module, method=subject.method, backend=backend, **options)
        names = [name for name, _ in subject.module.named_parameters()]
        return lambda *xs: f.apply(dict(zip(names, xs, strict=False)), *xs[len(names) :])

    if backend == "xla":  # It takes only code that traces, and compiling is slow.
        return wrap()
    return following_advice(wrap, value, lambda f, *xs: jax.block_until_ready(f(*xs)))


def following_advice(
    wrap: Callable[..., Any], value: Question, attempt: Callable[..., Any]
) -> Callable[..., Any]:
    """Wraps without options, or with `out_shapes` if the attempt's error asks for them."""
    plain = wrap()
    try:
        attempt(plain, *map(host, value.inputs))
    except Exception as error:
        if "out_shapes" in str(error) + "".join(getattr(error, "__notes__", ())):
            structs = [jax.ShapeDtypeStruct(t.shape, host(t).dtype) for t in value.expected or ()]
            return wrap(out_shapes=structs)
    return plain


def _left_to_libtorch(f: Callable[..., Any], question: Question) -> tuple[str, ...]:
    """Read from the error of `jax.export`, which needs no custom call that only raises."""
    jitted, arrays = jax.jit(question.ask(f)), [*map(host, question.inputs)]
    if TARGET_NAME not in jitted.lower(*arrays).as_text():
        return ()
    try:
        jax.export.export(jitted)(*arrays)
    except NotImplementedError as error:
        listed = [line for line in str(error).splitlines() if line.startswith("    ")]
        return tuple(sorted({line.strip().partition(": ")[0] for line in listed})) or (str(error),)
    return ()


def failure(error: Exception) -> tuple[str, str]:
    lines = [line for line in str(error).splitlines() if line and not line.startswith(" ")] or [""]
    if isinstance(error, errors.JaxTorchError):
        return REFUSED, lines[0][:400]
    if not isinstance(error, jax.errors.JaxRuntimeError):
        return CRASHED, f"{type(error).__name__}: {lines[0]}"[:400]
    # An error at run time arrives as the text of its traceback, which ends with it.
    return REFUSED if lines[-1].startswith(f"{errors.__name__}.") else CRASHED, lines[-1][:400]


def outcome(f: Callable[..., Any], question: Question, dtype: str) -> tuple[str, str]:
    try:
        answer = jax.jit(question.ask(f))(*map(host, question.inputs))
        actual = [np.asarray(array) for array in answer]
    except Exception as error:
        is_expected = question.expected is None and isinstance(error, jax.errors.JaxRuntimeError)
        return (RIGHT, "") if is_expected else failure(error)
    if question.expected is None:
        # Where PyTorch raises at run time, backend="xla" gives NaN.
        is_spoilt = any(np.isnan(array).all() for array in actual if array.size)
        return (RIGHT, "") if is_spoilt else (WRONG, "numbers, where PyTorch raises")
    return compared(actual, question.expected, dtype)


def compared(actual: Sequence[np.ndarray], reference: Tensors, dtype: str) -> tuple[str, str]:
    """The outcome of an answer, and the first difference from PyTorch's if there is one."""
    if len(actual) != len(reference):
        return WRONG, f"{len(actual)} results for {len(reference)}"
    relative, overall = _TOLERANCES["double" if dtype == "float64" else "single"]
    for number, (got, expected) in enumerate(zip(actual, map(host, reference), strict=True)):
        if got.shape != expected.shape:
            return WRONG, f"result {number} has shape {got.shape}, not {expected.shape}"
        wanted = jax.dtypes.canonicalize_dtype(expected.dtype)
        if got.dtype != wanted:
            return WRONG, f"result {number} has dtype {got.dtype}, not {wanted}"
        if wanted.kind in "biu":
            agrees = np.array_equal(got, expected)
        else:
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
            agrees = np.allclose(got.astype(wanted), expected, relative, overall * scale, True)
        if not agrees:
            return WRONG, f"result {number}: {got.ravel()[:4]} for {expected.ravel()[:4]}"
    return RIGHT, ""
