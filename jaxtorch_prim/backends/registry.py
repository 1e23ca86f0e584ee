"""Every value of `make_primitive(backend=...)`. A new backend adds one line here."""

from jaxtorch_prim.backends.fastest.backend import FastestBackend
from jaxtorch_prim.backends.inductor.backend import InductorBackend
from jaxtorch_prim.backends.libtorch import EagerBackend
from jaxtorch_prim.backends.replay.backend import DEFAULT, GRAPH
from jaxtorch_prim.backends.stablehlo.backend import StableHloBackend
from jaxtorch_prim.programs.origin import Backend

_ALL: list[Backend] = [
    DEFAULT,
    FastestBackend("fastest", needs_graph=False),
    EagerBackend("eager", needs_graph=False),
    GRAPH,
    InductorBackend("inductor", needs_graph=True),
    StableHloBackend(),
]
BACKENDS = {backend.name: backend for backend in _ALL}
