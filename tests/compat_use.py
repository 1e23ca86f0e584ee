"""The plugin behind `--use-all-of-compat`, which fails a run that leaves a function uncalled.

CI runs only a part of the tests on the oldest JAX and torch. This keeps that part complete.
"""

import functools
import importlib
import inspect
import pkgutil
import sys

import pytest

from jaxtorch_prim import _compat

# They run at import, or in the compiler's process, or only on CUDA.
ELSEWHERE = {
    "lookup",
    "versions",
    "hidden_from_dynamo",
    "compile_library",
    "uses_cudnn",
    "abandon_capture",
    "without_real_kernels",
}


class CompatUse:
    def __init__(self):
        self.unused = set()
        noting = {}
        for found in pkgutil.iter_modules(_compat.__path__):
            module = importlib.import_module(f"{_compat.__name__}.{found.name}")
            for name, value in vars(module).items():
                is_own = inspect.isroutine(value) and not name.startswith("_")
                is_own = is_own and value.__module__ in (module.__name__, "torch._C")
                if is_own and ELSEWHERE.isdisjoint([found.name, name]):
                    noting[id(value)] = self._noting(f"{found.name}.{name}", value)
        for name, module in list(sys.modules.items()):
            if name.startswith("jaxtorch_prim."):
                vars(module).update(
                    {key: noting[id(x)] for key, x in vars(module).items() if id(x) in noting}
                )

    def _noting(self, name, function):
        self.unused.add(name)

        @functools.wraps(function)
        def noting(*args, **kwargs):
            self.unused.discard(name)
            return function(*args, **kwargs)

        return noting

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self.unused &= set(node.workeroutput["unused"])

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["unused"] = list(self.unused)
        elif self.unused:
            print(f"\nNo test called these of _compat: {', '.join(sorted(self.unused))}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
