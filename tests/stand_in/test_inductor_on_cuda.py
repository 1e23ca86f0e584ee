"""Inductor compiles and loads Triton kernels for CUDA, with pip's wheels and no toolkit."""

import jax
import pytest
from torch import nn

from jaxtorch_prim import make_primitive
from steps import DEVICE, GPU, recorded, zeros


@pytest.mark.slow_compile
@pytest.mark.filterwarnings("error:.*runs on the graph backend")
def test_two_programs_that_share_a_kernel_both_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTORCH_PRIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    f = make_primitive(nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(GPU), backend="inductor")
    x = zeros(4, 8)
    for function, args in (f, [x]), (f.apply, [jax.device_put(f.params(), DEVICE), x]):
        call = recorded(jax.jit(function), *args)
        assert (call.launches("triton_poi"), call.synchronisations) == (1, 0)
        assert {entry.device for entry in call.of("launch")} == {GPU.index}
