"""The errors that jaxtorch_prim raises on purpose. Each message names the cause and the fix.

```python
try:
    make_primitive(nn.Dropout())(jnp.ones(3))
except errors.MissingKeyError as error:
    assert "rng=" in str(error)
```

An error of the torch code's own comes out as itself. An error raised while a call runs reaches the
caller as JAX's `JaxRuntimeError` or `ValueError`, whose text holds the class's name and message.
"""

__all__ = [
    "BufferUpdateError",
    "DerivativeError",
    "IntegerOverflowError",
    "InvalidTypeError",
    "InvalidValueError",
    "JaxTorchError",
    "LoweringError",
    "MissingKeyError",
    "SetupError",
    "StaleTraceError",
    "TracingError",
    "UnsupportedCodeError",
]


class JaxTorchError(Exception):
    """The base class of every error here."""


class InvalidTypeError(JaxTorchError, TypeError):
    """An argument, option or weight has a type or dtype that cannot be used."""


class InvalidValueError(JaxTorchError, ValueError):
    """An argument, option or weight has a value, name or shape that cannot be used."""


class IntegerOverflowError(JaxTorchError, OverflowError):
    """An integer argument or weight needs 64 bits, and JAX's x64 mode is off."""


class SetupError(JaxTorchError, RuntimeError):
    """The machine lacks something that the call needs: a compiler, a cache folder or a backend."""


class TracingError(JaxTorchError, RuntimeError):
    """The code cannot be recorded as a graph, and the chosen backend needs one."""


class LoweringError(JaxTorchError, NotImplementedError):
    """`backend="xla"` needs libtorch for an operator, and the export or platform has none."""


class UnsupportedCodeError(JaxTorchError, RuntimeError):
    """The torch code does something that has no right answer under JAX, on any backend."""


class MissingKeyError(UnsupportedCodeError):
    """The code draws random numbers, and the call has no `rng=`."""


class BufferUpdateError(UnsupportedCodeError):
    """The code updates a buffer that was not passed to `apply_stateful`."""


class DerivativeError(UnsupportedCodeError):
    """The derivative that was asked for does not exist, or autograd would get it wrong."""


class StaleTraceError(UnsupportedCodeError):
    """Something that the code reads has changed since the call was traced."""
