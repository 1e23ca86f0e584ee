"""Every private or version-dependent name of JAX and of torch. `lookup` says how they are found."""

from jaxtorch_prim._compat import versions as versions
