import runpy
import types
from pathlib import Path

import pytest


@pytest.fixture
def example():
    """Loads a script of examples/ without running its main part."""

    def load(name):
        path = Path(__file__).parents[2] / "examples" / f"{name}.py"
        return types.SimpleNamespace(**runpy.run_path(str(path)))

    return load
