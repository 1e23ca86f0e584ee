"""Examples a second, forward and with gradients, by batch size."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from bench import models, steps, translators
from bench.case import DEVICE, EAGER, INDUCTOR, Case

BATCHES = (1, 8, 16, 32)


def mlp_cases(quick: bool) -> Iterator[Case]:
    return _cases("MLP", models.mlp(), lambda n: torch.randn(n, 32, device=DEVICE), quick)


def resnet_cases(quick: bool) -> Iterator[Case]:
    # A step takes seconds on a CPU. The callbacks do what torch2jax does there, and no faster.
    # The suite of its steps has the translators at these batch sizes.
    left_out = ("jax.pure_callback", "buffer_callback", *translators.ALL)
    model = models.resnet(quick)
    return _cases(
        "ResNet-50", model, lambda n: models.images(n, quick), quick, left_out, is_apart=True
    )


def _cases(
    name: str,
    model: nn.Module,
    inputs: Callable[[int], torch.Tensor],
    quick: bool,
    left_out: Sequence[str] = (),
    is_apart: bool = False,
) -> Iterator[Case]:
    unwanted = (*left_out, INDUCTOR, EAGER)
    for work, ways in (("forward", steps.forward), ("forward and backward", steps.gradient)):
        for batch in BATCHES[: 1 if quick else None]:
            curve = f"{name}, {work}"
            contenders = {n: c for n, c in ways(model, inputs(batch)).items() if n not in unwanted}
            point = curve, "examples", batch
            yield Case(
                f"{curve}, batch {batch}", contenders, seconds=10, point=point, is_apart=is_apart
            )
