"""Every value of `make_primitive(backend=...)`. A new backend adds one line here."""

from jaxtorch_prim.backends.inductor.backend import InductorBackend
from jaxtorch_prim.backends.libtorch import EagerBackend
from jaxtorch_prim.backends.replay.backend import ReplayBackend
from jaxtorch_prim.backends.stablehlo.backend import StableHloBackend
from jaxtorch_prim.programs.origin import Backend

_ALL: list[Backend] = [
    ReplayBackend("auto", needs_graph=False),
    EagerBackend("eager", needs_graph=False),
    ReplayBackend("graph", needs_graph=True),
    InductorBackend("inductor", needs_graph=True),
    StableHloBackend(),
]
BACKENDS = {backend.name: backend for backend in _ALL}
