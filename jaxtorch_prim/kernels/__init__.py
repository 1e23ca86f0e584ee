"""Points `jaxtorch_prim.kernels` at the top-level kernels/ folder in a checkout.

A wheel holds that folder's modules here instead. The folder has no `__init__.py` of its own,
since from the repository's root it would then hide Hugging Face's `kernels` package.
"""

from pathlib import Path

__path__.append(str(Path(__file__).parents[2] / "kernels"))
