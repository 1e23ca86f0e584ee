"""One file of rules for each family of operators. Views need none: see `strides`."""

from jaxtorch_prim.backends.stablehlo.rules import (  # noqa: F401
    attention,
    convolution,
    creation,
    distances,
    elementwise,
    embeddings,
    fourier,
    indexing,
    linalg,
    losses,
    normalisation,
    pooling,
    products,
    random,
    rearranging,
    recurrent,
    reductions,
    resampling,
    sorting,
    special,
)
