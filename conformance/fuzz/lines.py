"""The lines that programs are made of.

`{a}` and `{b}` are tensors, `{d}` and `{e}` are axes of `{a}`, and `{v}` is a new name. `i` holds
distinct indices, some negative, and `k` is a 0-d index.
"""

VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.movedim({d}, -1)",
    "{a}.unsqueeze({d})",
    "{a}.squeeze({d})",
    "{a}.select({d}, -1)",
    "{a}.narrow({d}, 0, 1)",
    "{a}[1:]",
    "{a}[..., ::2]",
    "{a}.diagonal(0, {d}, {e})",
    "{a}.unbind({d})[0]",
    "{a}.chunk(2, {d})[-1]",
    "{a}.unfold({d}, 2, 2)",
    "{a}.expand(2, *{a}.shape)",
    "{a}.view(-1)",
    "{a}.detach()",
    "{a}[k]",
    # Each is a view or a copy, by the strides or the dtype.
    "{a}.contiguous()",
    "{a}.contiguous(memory_format=torch.channels_last)",
    "{a}.reshape(-1)",
    "{a}.reshape({a}.shape[::-1])",
    "{a}.flatten({d})",
    "{a}.float()",
]
RESULTS = [
    "{a} + {b}",
    "{a} * {b}",
    "{a} @ {b}",
    "{a}.sin()",
    "{a}.clone()",
    "2 ** {a}.tanh()",
    "F.logsigmoid({a})",
    "F.gelu({a})",
    "F.layer_norm({a}, {a}.shape[-1:], eps=0.1)",
    "F.group_norm({a}, 1, eps=0.1)",
    "F.batch_norm({a}, None, None, training=True, eps=0.1)",
    "F.pad({a}, (1, 0))",
    "F.avg_pool2d({a}, 2, 1)",
    "{a}.softmax({d})",
    "{a}.sum({d})",
    "{a}.mean({d}, keepdim=True)",
    "{a}.cumsum({d})",
    "{a}.flip({d})",
    "{a}.roll(1, {d})",
    "{a}.tril()",
    "{a}.sort({d}, stable=True).values",
    "{a}.amax({d})",
    "torch.cat([{a}, {b}], {d})",
    "torch.stack([{a}, {b}], {d})",
    "torch.zeros_like({a})",
    "torch.ones({a}.shape)",
    "{a}.new_full({a}.shape, 2)",
]
INDEXING = [
    "{a}[i]",
    "{a}[..., i]",
    "{a}[i, i]",
    "{a}[i, :, i]",
    "{a}.index_select({d}, i % 3)",
    "{a}.index_fill({d}, i, -1.0)",
    "{a}.index_add({d}, i % 3, {b}.index_select({d}, i % 3))",
    "{a}.take(i)",
    "{a}.gather({d}, {b}.argsort({d}, stable=True))",
    "F.embedding(i % 3, {a})",
]
MASKS = [
    "{a} > 0.1234",
    "torch.where({a} > 0.1234, {a}, {b})",
    "{a}.masked_fill({b} < 0.1234, 0.5)",
    "{a} * ({b} > 0.1234)",
]
PROMOTIONS = [
    "{a}.double()",
    "{a}.double().sum()",
    "{a}.sum()",
    "({a} * 3.21).long()",
    "({a} * 3.21).to(torch.int16)",
    "{a} * k",
    "{a} + i[0] / 2",
    "{a} / 2",
    "{a} * 2 + True",
]
WRITES = [
    "{a}.mul_(0.5)",
    "{a}.zero_()",
    "{a}.sin_()",
    "{a}.add_({b})",
    "{a}.mul_({b})",
    "{a}.copy_({b})",
    "{a}.clamp_(min=0.1234)",
    "{a}.cumsum_({d})",
    "{a}.contiguous().add_(1)",
    "{a}.reshape(-1).neg_()",
    "{a}.select({d}, 0).fill_({b}.sum())",
    "{a}.diagonal().add_(1)",
    "{a}[..., 0] = {b}[..., -1] * 2",
    "{a}[i] = {b}[i] * 2",
    "{a}[..., i] += 1",
    "{a}[k] = {b}[0] * 2",
    "{a}[{b} > 0.1234] = 0",
    "{a}.masked_fill_({b} > 0.1234, 2)",
    "{a}.index_fill_({d}, i, 3)",
    "{a}.index_copy_({d}, i % 3, {b}.index_select({d}, i % 3))",
    "{a}.detach().add_(1)",
    "torch.mul({b}.detach(), 2, out={a}.detach())",
    "with torch.no_grad(): {a}.mul_(2)",
    "with torch.no_grad(): {a}.copy_({b})",
]
WITHOUT_GRADIENT = [
    "with torch.no_grad(): {v} = {a} * {b}",
    "with torch.no_grad(): {v} = {a}.unsqueeze({d})",
]
# Their graphs hold only for some values.
BRANCHES = [
    "{v} = {a}.cos() if {b}.sum() > 0.1234 else {a}.sin()",
    "{v} = {a}[{b} > 0.1234].sum()",
    "{v} = {a} * int(k)",
    "if {b}.mean() > 0.1234: {a}.mul_(2)",
]
# Their sizes depend on values.
SELECTIONS = [
    "{a}[{b} > 0.1234]",
    "{a}[{a} < 0.4321]",
    "{a}[{a}.reshape(len({a}), -1).sum(1) > -0.4321]",
    "{a}[..., {b}.flatten()[: {a}.shape[-1]] > -0.4321]",
    "{a}.masked_select({b} > -0.4321)",
    "({a} > 0.1234).nonzero()",
    "{a}[({a} > -0.4321).nonzero(as_tuple=True)]",
    "{a}.index_select({d}, ({a}.movedim({d}, 0).flatten(1).sum(1) > -0.5).nonzero().flatten())",
    "{a}.flatten().repeat_interleave(({a}.flatten().abs() * 1.234).long().clamp(max=2))",
    "({a} * 1.234).long().unique()",
    "({a} * 1.234).long().unique(return_inverse=True)[1]",
    "({a} * 1.234).long().unique(return_counts=True)[1]",
    "({a} * 0.789).long().flatten().unique_consecutive(return_counts=True)[1]",
    "({a}.flatten().abs() * 1.234).long().bincount()",
    "torch.arange(({a} > 0.1234).sum().item())",
    "{a}[: ({b} > 0.4321).sum().item()]",
]
# What code does with a selection, beside all that it does with other tensors.
ON_SELECTIONS = [
    "{a}[:2]",
    "{a}[:-1]",
    "{a}[-2:]",
    "{a}[:, None] * {b}[None]",
    "{a}[:, None] * w.flatten()[:3]",
    "{a} * x.sum()",
    "{a} / ({a}.numel() + 1)",
    "{a} * ({b}.shape[0] + 1) ** -0.5",
    "{a}.T @ {b}",
    "{a}.view(-1, 3)",
    "{a}.repeat(2, *[1] * ({a}.ndim - 1))",
    "torch.stack([{a}, {a}.cos()]).view(-1)",
    "torch.cat([{a}.flatten(), {b}.flatten()])",
    "torch.cat([{a}.flatten(), x.flatten()]).max()",
    "{a}.flatten().dot({a}.flatten().cos())",
    "({a} + 3).norm(dim={d})",
    "{a}.log_softmax({d})",
    "{a}.logsumexp({d})",
    "F.layer_norm({a}[:, None] * w[0], w.shape[1:], w[-1], w[0], eps=0.1)",
    "F.cross_entropy({a}[:, None] * w[0], ({a} > 0.4321).long(), reduction='sum', ignore_index=1)",
    "F.cross_entropy({a}[:, None] * w[0], ({a} > 0.4321).long(), w[-1].detach().exp())",
    "F.nll_loss({a}[:, None] * w[0], ({a} > 0.4321).long(), reduction='none')",
    "F.linear({a}[:, None] * w[0], w, w[:, 0])",
    "({a} > 0.1234).any({d})",
    "({a} * 3.21).long().flatten().cumsum(0)",
    "({a} * 3.21).long().flatten().sort(stable=True).indices",
    "x.flatten()[({a} * 3.21).long() % 3]",
    "x.flatten()[({a} * 3.21).long() % 3 - 3]",
    "{a}.flatten()[{a}.flatten().argsort(stable=True)]",
    "w.flatten().index_add(0, ({a} * 3.21).long().flatten() % 3, {a}.flatten())",
    "w.index_add(0, ({a} * 3.21).long().flatten() % len(w), {a}.view(-1, 1) * w[0])",
    "w.flatten().scatter_add(0, ({a} * 3.21).long().flatten() % 2, {a}.flatten())",
    "w.flatten().index_put((({a} * 3.21).long() % 2,), {a}, accumulate=True)",
    "{a}.sin() if {a}.numel() else {a}",
    "{a}.cos() if {a}.numel() > 3 else {a}.sin()",
]
MASKED_WRITES = [
    "{a}[{a} > 0.1234] = {a}[{a} > 0.1234].sqrt()",
    "m = {b} > 0.1234; {a}[m] = {b}[m].log() * {a}[m]",
    "m = {b} < 0.1234; {a}[m] += {b}[m].exp()",
]


def _assigned(expressions: list[str]) -> list[str]:
    return [f"{{v}} = {expression}" for expression in expressions]


# Each kind of line, and how often it is chosen.
KINDS = [
    (_assigned(VIEWS), 25),
    (_assigned(RESULTS), 22),
    (_assigned(INDEXING), 10),
    (_assigned(MASKS), 5),
    (_assigned(PROMOTIONS), 8),
    (WRITES, 35),
    (WITHOUT_GRADIENT, 3),
    (BRANCHES, 2),
]
SELECTING_KINDS = [
    (_assigned(SELECTIONS), 30),
    (_assigned(ON_SELECTIONS), 45),
    (MASKED_WRITES, 8),
    (_assigned(VIEWS), 15),
    (_assigned(RESULTS), 25),
    (_assigned(INDEXING), 4),
    (_assigned(MASKS), 3),
    (_assigned(PROMOTIONS), 4),
    (WRITES, 12),
    (BRANCHES, 3),
]
