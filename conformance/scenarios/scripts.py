"""What a script does with its module, drawn from a seed."""

import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from conformance.scenarios.models import FEATURES


class Change(NamedTuple):
    feature: str
    value: float


class Load(NamedTuple):
    """`f.load` of other weights."""

    seed: int


class PlainTorch(NamedTuple):
    """A call of the module itself."""

    seed: int


class Call(NamedTuple):
    # "direct", "new jit" or "old jit", which is the same jitted function each time.
    way: str
    # "value", "grad" or "vmap".
    transformation: str
    gives_weights: bool
    seed: int


Step = Change | Load | PlainTorch | Call


class Scenario(NamedTuple):
    features: tuple[str, ...]
    # The folder that the module's file is imported from.
    folder: str
    backend: str
    steps: tuple[Step, ...]


def generate(seed: int) -> Scenario:
    draw = random.Random(seed)
    features = tuple(draw.sample(list(FEATURES), draw.randint(2, 6)))
    backends = ["auto", "auto", "eager"]
    if all(FEATURES[name].has_graph for name in features):
        backends += "graph", "xla"
    changeable = [name for name in features if FEATURES[name].change]
    # Few kinds of call, so that each comes again after something has changed.
    ways, transformations = ("direct", "new jit", "old jit"), ("value", "grad", "vmap")
    kinds = [(draw.choice(ways), draw.choice(transformations), draw.random() < 0.5) for _ in "abc"]
    steps: list[Step] = []
    for _ in range(draw.randint(4, 7)):
        number = draw.randrange(1000)
        steps.append(Call(*draw.choice(kinds), number))
        between: list[list[Step]] = [[], [Load(number + 1)], [PlainTorch(number)]]
        if changeable:
            between += [[Change(draw.choice(changeable), draw.randint(1, 16) / 8)]] * 3
        steps += draw.choice(between)
    folder = draw.choice(["project", "site-packages"])
    return Scenario(features, folder, draw.choice(backends), tuple(steps))


def shrink(scenario: Scenario, fails: Callable[[Scenario], bool]) -> Scenario:
    """Returns a scenario that still fails, and that no step or feature can be taken out of."""
    while smaller := next(filter(fails, _smaller(scenario)), None):
        scenario = smaller
    return scenario


def _smaller(scenario: Scenario) -> Iterator[Scenario]:
    features, steps = scenario.features, scenario.steps
    for name in features:
        yield scenario._replace(
            features=tuple(other for other in features if other != name),
            steps=tuple(s for s in steps if not (isinstance(s, Change) and s.feature == name)),
        )
    for i in range(len(steps)):
        yield scenario._replace(steps=steps[:i] + steps[i + 1 :])
