"""Has another process run Inductor, which patches torch and `nn.Module` for all threads."""

import atexit
import contextlib
import contextvars
import multiprocessing.connection
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from jaxtorch_prim.backends.inductor.recipe import Manifest, Recipe, RecipePickler
from jaxtorch_prim.errors import SetupError

# It takes seconds to start, and programs tend to come in bursts. But it holds much memory.
_IDLE_SECONDS = 30
# Inductor's own defaults. On macOS it links rightly only if the name says clang.
_USUAL_COMPILER = "clang++" if sys.platform == "darwin" else "g++"
_START = "from jaxtorch_prim.backends.inductor.worker import main; main()"
_VARIABLES = ("TORCHINDUCTOR_", "AOT_INDUCTOR_", "ATEN_CPU_CAPABILITY", "CUDA_HOME")
_deadline = contextvars.ContextVar[float | None]("deadline", default=None)


class CompilationFailed(RuntimeError):
    """Inductor could not compile one program. Others may be fine."""


class Context(NamedTuple):
    """The settings of this process that decide what Inductor generates."""

    threads: int
    default_dtype: torch.dtype
    tf32: bool
    deterministic: bool
    # Whether oneDNN and cuDNN are on, which decides the layouts of convolutions' results.
    libraries: tuple[bool, bool]
    environment: dict[str, str]

    @classmethod
    def current(cls) -> "Context":
        variables = {n: v for n, v in sorted(os.environ.items()) if n.startswith(_VARIABLES)}
        return cls(
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.backends.cuda.matmul.fp32_precision == "tf32",
            torch.are_deterministic_algorithms_enabled(),
            (bool(torch.backends.mkldnn.enabled), bool(torch.backends.cudnn.enabled)),
            variables | {"CXX": _compiler()},
        )


class Job(NamedTuple):
    recipe: Recipe
    context: Context
    # The path to write.
    library: str


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Makes this thread's compilations fail once so many seconds have passed."""
    token = _deadline.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def has_compiler() -> bool:
    return shutil.which(_compiler_name()) is not None


def _compiler_name() -> str:
    return os.environ.get("CXX", _USUAL_COMPILER)


def _compiler() -> str:
    name = _compiler_name()
    if (path := shutil.which(name)) is None:
        raise SetupError(
            f"backend='inductor' needs a C++ compiler, and {name!r} was not found. Install "
            f"{_USUAL_COMPILER} or set CXX to one program, with no arguments, or use "
            "backend='graph', which needs none."
        )
    return path


class _Worker:
    def __init__(self, environment: dict[str, str]) -> None:
        self.environment, self.owner = environment, os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"import sys; sys.path[:] = {[*map(str, sys.path)]}; {_START}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | environment,
            # So that it can be ended together with the compilers that it has started.
            process_group=0,
        )

    def ask(self, job: Job) -> Manifest | str:
        assert self._process.stdin and self._process.stdout
        try:
            RecipePickler(self._process.stdin).dump(job)
            self._process.stdin.flush()
            deadline = _deadline.get()
            seconds = None if deadline is None else max(deadline - time.monotonic(), 0)
            if not multiprocessing.connection.wait([self._process.stdout.fileno()], seconds):
                raise TimeoutError("its time ran out")
            return pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError):
            code = self._process.wait()
            self._log.seek(0)
            log = self._log.read().decode(errors="replace")
            return f"{log}\nThe compiler's process ended with status {code}."

    def end(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self._process, self._log:
            pass


_lock = threading.RLock()
_worker: _Worker | None = None
_timer: threading.Timer | None = None


def compile_library(job: Job) -> Manifest:
    global _worker, _timer
    with _lock:
        if _timer:
            _timer.cancel()
        # Inductor reads its variables once.
        if _worker is None or _worker.environment != job.context.environment:
            _end_worker()
            _worker = _Worker(job.context.environment)
        try:
            answer = _worker.ask(job)
            if isinstance(answer, str):
                raise CompilationFailed(answer)
        except BaseException:
            # It may be halfway through a job, or have been left in a bad state by one.
            _end_worker()
            raise
        _timer = threading.Timer(_IDLE_SECONDS, _end_idle_worker)
        _timer.daemon = True
        _timer.start()
        return answer


def _end_idle_worker() -> None:
    with _lock:
        if _timer is threading.current_thread():
            _end_worker()


@atexit.register
def _end_worker() -> None:
    global _worker
    worker, _worker = _worker, None
    if worker is not None and worker.owner == os.getpid():
        worker.end()
