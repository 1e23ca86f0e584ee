"""The table names real operators, and matches them whole."""

import pytest
import torch

from jaxtorch_prim._compat.versions import FOUND, OLDEST
from jaxtorch_prim.ir import operator_table as table

aten = torch.ops.aten


@pytest.mark.skipif(FOUND["torch"].startswith(OLDEST["torch"]), reason="some operators are newer")
def test_every_entry_is_an_operator():
    def exists(entry):
        name, _, overload = entry.partition(".")
        return hasattr(aten, name) and overload in ("", *getattr(aten, name).overloads())

    facts = [fact for fact in vars(table).values() if isinstance(fact, table.Operators)]
    entries = {entry for fact in facts for entry in fact.entries}
    assert len(entries) > 200
    assert {entry for entry in entries if not exists(entry)} <= {"cholesky"}  # Gone in torch 2.16.


def test_an_entry_matches_a_whole_name_or_one_overload():
    fact = table.Operators("add view.default", values={"mm": 0})
    assert aten.add.Tensor in fact and aten.add.Scalar in fact and aten.view.default in fact
    assert fact.get(aten.mm.default) == 0 and aten.mm.default in fact
    others = aten.add_.Tensor, aten.addmm.default, aten.view.dtype, torch.ops.prims.add.default
    assert not [op for op in (*others, "add", None) if op in fact]
