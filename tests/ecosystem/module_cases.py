"""What every module from `make_torch_module` must do."""

import copy
import io

import torch

from support import assert_close


def check_copies(module, x):
    """Each copy goes on exactly as the module does, and shares no tensor with it."""
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    copies = [torch.load(file, weights_only=False), copy.deepcopy(module), copy.deepcopy(module)]
    for tensor in copies[-1].state_dict().values():
        tensor.zero_()
    copies[-1].load_state_dict(module.state_dict())
    results = []
    for each in (*copies, module):
        torch.manual_seed(1)
        results.append((each(x), dict(each.state_dict())))
    for result in results[:-1]:
        assert_close(result, results[-1], 0, 0)


def check_learns(module, x):
    optimiser, losses = torch.optim.Adam(module.parameters(), 0.05), []
    for _ in range(30):
        optimiser.zero_grad()
        losses.append((module(x) - 1).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 3
