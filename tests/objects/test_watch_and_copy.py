"""The walk, the watch, the copy and the comparison, on plain Python objects."""

import collections
import copy
import functools
import types

import numpy as np
import pytest

from jaxtorch_prim.objects.comparing import first_difference
from jaxtorch_prim.objects.copying import Copy, private_state, with_referrers
from jaxtorch_prim.objects.walk import Walk
from jaxtorch_prim.objects.watch import Watch


class Slotted:
    __slots__ = "late", "value"

    def __init__(self):
        self.value = 1


class Table(dict):
    pass


def new_state():
    table = Table(a=1)
    table.name = "table"
    return types.SimpleNamespace(
        number=0.0,
        items=[1, (2, [3])],
        ordered=collections.OrderedDict(a=1, b=1),
        counts=collections.defaultdict(int),
        recent=collections.deque([1], maxlen=2),
        members={1},
        array=np.zeros(2),
        slotted=Slotted(),
        table=table,
        step=functools.partial(pow, exp=[2]),
    )


# Each change, and the path that names it.
CHANGES = {
    "state.number": lambda x: setattr(x, "number", -0.0),
    "state.added": lambda x: setattr(x, "added", None),
    "state.items[1][1]": lambda x: x.items[1][1].append(4),
    "state.ordered['a']": lambda x: x.ordered.update(a=True),
    "state.counts['b']": lambda x: x.counts["b"],
    "state.recent": lambda x: x.recent.extend([2, 3]),
    "state.members": lambda x: x.members.clear(),
    "state.array": lambda x: x.array.fill(1),
    "state.slotted.late": lambda x: setattr(x.slotted, "late", 1),
    "state.table['a']": lambda x: x.table.pop("a"),
    "state.table.name": lambda x: setattr(x.table, "name", "other"),
    "exp": lambda x: x.step.keywords["exp"].pop(),
}


@pytest.mark.parametrize("earlier_looks", [0, 2])
@pytest.mark.parametrize("path", CHANGES)
def test_a_watch_names_a_change_and_puts_it_back(path, earlier_looks):
    state = new_state()
    watch = Watch(Walk({"state": state}).nodes.values())
    for _ in range(earlier_looks):
        assert not watch.changes()
    CHANGES[path](state)
    assert first_difference(state, new_state()) is not None
    assert [change.path for change in watch.restore()] == [path]
    assert first_difference(state, new_state()) is None
    assert not watch.changes()


def test_a_watch_notices_a_new_order():
    ordered = collections.OrderedDict(a=1, b=2)
    watch = Watch(Walk({"ordered": ordered}).nodes.values())
    assert not watch.changes()
    ordered.move_to_end("a")
    assert watch.restore()
    assert list(ordered) == ["a", "b"]


@pytest.mark.parametrize("path", CHANGES)
def test_a_copy_is_of_the_objects_as_the_walk_met_them(path):
    state = new_state()
    walk = Walk({"state": state})
    CHANGES[path](state)
    changed = copy.deepcopy(state)
    made = Copy(with_referrers(walk, private_state(walk))).of(state)
    assert first_difference(made, new_state()) is None
    CHANGES[path](made)
    assert first_difference(made, state) is first_difference(state, changed) is None


def test_a_copy_keeps_cycles_and_shared_parts():
    def count():
        state.seen.append(count)
        return len(state.alias)

    state = types.SimpleNamespace(seen=[])
    state.alias, state.itself = state.seen, state
    walk = Walk({"function": count})
    made = Copy(with_referrers(walk, private_state(walk)))
    assert [made.of(count)() for _ in range(2)] == [1, 2]
    assert made.of(state).itself is made.of(state)
    assert made.of(state).seen[0] is made.of(count)
    assert not state.seen


def test_a_difference_has_a_path():
    ours, theirs = new_state(), new_state()
    theirs.items[1][1][0] = 3.0
    assert first_difference(ours, theirs, "state") == ("state.items[1][1][0]", 3, 3.0)
