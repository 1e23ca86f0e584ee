"""Every private or version-dependent import of JAX and of torch."""

from jaxtorch_prim._compat import versions as versions
