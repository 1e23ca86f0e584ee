"""The table names real operators, and matches them whole."""

import torch

from jaxtorch_prim._compat.versions import FOUND, release
from jaxtorch_prim.ir import operator_table as table

aten = torch.ops.aten

# The operators that only some supported releases of torch have, and one release that has each.
# It may be absent from any other, but a misspelt name still fails on that one.
KNOWN_IN = {
    "cholesky": (2, 11),
    "_upsample_inter_area2d": (2, 16),
    "_upsample_lanczos2d_aa": (2, 16),
    "_upsample_lanczos2d_aa_backward": (2, 16),
    "linalg_matrix_sqrth": (2, 16),
    "linalg_polar": (2, 16),
}


def test_every_entry_is_an_operator():
    def exists(entry):
        name, _, overload = entry.partition(".")
        return hasattr(aten, name) and overload in ("", *getattr(aten, name).overloads())

    facts = [fact for fact in vars(table).values() if isinstance(fact, table.Operators)]
    entries = {entry for fact in facts for entry in fact.entries}
    assert len(entries) > 200
    installed = release(FOUND["torch"])[:2]
    required = {entry for entry in entries if KNOWN_IN.get(entry, installed) == installed}
    assert not {entry for entry in required if not exists(entry)}


def test_an_entry_matches_a_whole_name_or_one_overload():
    fact = table.Operators("add view.default", values={"mm": 0})
    assert aten.add.Tensor in fact and aten.add.Scalar in fact and aten.view.default in fact
    assert fact.get(aten.mm.default) == 0 and aten.mm.default in fact
    others = aten.add_.Tensor, aten.addmm.default, aten.view.dtype, torch.ops.prims.add.default
    assert not [op for op in (*others, "add", None) if op in fact]
