import logging
import os
import warnings

import pytest


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    """CI keeps its folder. The backend's source is in each key, so none is stale."""
    return os.environ.get("JAXTORCH_PRIM_CACHE_DIR") or tmp_path_factory.mktemp("compiled")


@pytest.fixture(autouse=True)
def _really_compiled(cache_folder, monkeypatch, caplog):
    """Right answers would hide it if PyTorch's own kernels stood in for the compiled code."""
    monkeypatch.setenv("JAXTORCH_PRIM_CACHE_DIR", str(cache_folder))
    with warnings.catch_warnings(), caplog.at_level(logging.WARNING, "jaxtorch_prim"):
        warnings.filterwarnings("error", ".*runs on the graph backend")
        yield
    assert not [r for r in caplog.get_records("call") if "ran the call again" in r.getMessage()]
