"""A progress bar that needs no package, since a GPU machine may be offline."""

import shutil
import sys

_WIDTH = 20


class Progress:
    def __init__(self, suite: int, suites: int) -> None:
        self._prefix, self._shown = f"suite {suite + 1}/{suites}", ""

    def show(self, label: str, share: float) -> None:
        """`share` is how much of the case named `label` is done."""
        if sys.stderr.isatty():
            bar = ("#" * round(share * _WIDTH)).ljust(_WIDTH, ".")
            line = f"{self._prefix} [{bar}] {label}"[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line}\033[K", end="", file=sys.stderr, flush=True)
        elif label != self._shown:
            print(f"{self._prefix}: {label}", file=sys.stderr, flush=True)
        self._shown = label

    def close(self) -> None:
        if sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)
