"""An outcome that is remembered must be the one that the call would have had."""

import copy
import pickle
import threading

import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from jaxtorch_prim.errors import TracingError
from jaxtorch_prim.tracing import result_types
from support import assert_close, graph_of, normal, tensor


def facts(code, x):
    """What the code can tell of its results: layouts, lazy flags, and which are one memory."""
    results = [x, *code(x)]
    memories = [t.untyped_storage()._cdata for t in results]
    return [
        (
            (t.shape, t.stride(), t.storage_offset(), t.dtype),
            (t.is_conj(), t.is_neg(), t.is_inference()),
            memories.index(memory),
            [t is other for other in results],
        )
        for t, memory in zip(results, memories, strict=True)
    ]


def assert_recorded_as_run(code, x):
    found = []
    graph_of(lambda _, tensors: found.append(facts(code, tensors[0])) or [], x)
    assert found[-1] == facts(code, x.clone())


def numbers(x):
    flags = x > 0
    return [flags * number for number in (1, 1.0, True, 1j)]


def lazy_flags(x):
    z = torch.complex(x, x)
    return [view for t in (z, z.conj()) for view in (t.T, t.conj(), t.imag, t.resolve_conj())]


def offsets(x):
    return [x[i].view(1, 4) for i in range(3)]


def layouts(x):
    square = x[:, :3].clone()
    return [result for t in (square, square.T) for result in (t.sin(), t.reshape(-1), t.clone())]


def in_place(x):
    a, b = x.sin(), x.sin()
    return a.add_(a), a.add_(b), b.add_(a), torch.add(a, b, out=b), torch.add(a, a, out=a)


def relaid(x):
    a, b, c, d = x.sin(), x.sin(), x.new_empty(0), x.new_empty(0)
    return a.t_(), b.t_(), b.unsqueeze_(0), torch.sin(x, out=c), torch.sin(x, out=d), c[2]


def inference_mode(x):
    outside = x.sin()
    with torch.inference_mode():
        inside = x.sin()
        results = outside.T, inside.T, outside.to(outside.dtype), outside.contiguous()
    return *results, inside.T, outside.T


def group_norm_gradients(x):
    x, weight = x.view(1, 4, 3), x.new_ones(4)
    _, *statistics = torch.native_group_norm(x, weight, weight, 1, 4, 3, 2, 1e-5)
    backward = torch.ops.aten.native_group_norm_backward
    masks = [True, True, True], [False, True, False]
    results = [t for mask in masks for t in backward(x, x, *statistics, weight, 1, 4, 3, 2, mask)]
    return [result for result in results if result is not None]


CODES = [numbers, lazy_flags, offsets, layouts, in_place, relaid, inference_mode]


@pytest.mark.parametrize("code", [*CODES, group_norm_gradients])
def test_calls_that_look_alike_keep_their_own_results(code):
    for _ in range(2):
        assert_recorded_as_run(code, torch.ones(3, 4))


def test_the_default_dtype_counts():
    x = torch.ones(3, dtype=torch.int32)
    for dtype in torch.float32, torch.float64, torch.float32:
        torch.set_default_dtype(dtype)
        assert_recorded_as_run(lambda x: [x / 2, x.sin()], x)


def test_a_backend_switch_counts():
    """The CPU's own kernel has no channels-last form in three dimensions. oneDNN's has."""

    def code(x):
        x = x.contiguous(memory_format=torch.channels_last_3d)
        return [nn.functional.conv3d(x, x.new_ones(4, 4, 3, 3, 3))]

    x, strides = torch.ones(2, 4, 5, 5, 5), set()
    for is_enabled in True, False:
        with torch.backends.mkldnn.flags(is_enabled, allow_tf32=None):
            assert_recorded_as_run(code, x)
            strides.add(code(x)[0].stride())
    assert len(strides) == 2


def test_a_custom_operator_s_fake_kernel_is_asked_each_time():
    length = [2]

    @torch.library.custom_op("result_types::head", mutates_args=())
    def head(x: torch.Tensor) -> torch.Tensor:
        return x[: length[0]].clone()

    head.register_fake(lambda x: x.new_empty(length[0]))
    for length[0] in 2, 3:
        assert_recorded_as_run(lambda x: [head(x)], torch.ones(4))


def test_a_deep_model_asks_few_fake_kernels_and_the_table_stays_bounded(monkeypatch):
    asked, infer = [], result_types.infer
    monkeypatch.setattr(result_types, "infer", lambda *call: asked.append(1) or infer(*call))
    monkeypatch.setattr(result_types, "_outcomes", {})
    monkeypatch.setattr(result_types, "MOST_OUTCOMES", 10)

    def deep(_, tensors):
        (x,) = tensors
        for _ in range(50):
            x = (x @ x).softmax(0)
        return [x]

    assert len(graph_of(deep, torch.ones(3, 3)).nodes) == 100
    assert len(asked) == 2
    graph_of(lambda _, tensors: [tensors[0] * n for n in range(30)], torch.ones(3))
    assert len(result_types._outcomes) <= 10


def test_a_change_of_layout_through_data_is_no_graph():
    def code(x):
        y = x.sin()
        y.data = y.data.T
        return y * 1

    with pytest.raises(TracingError, match=r"assigns to \.data"):
        graph_of(lambda _, tensors: [code(*tensors)], torch.ones(3, 3))
    x = normal(3, 3)
    assert_close(make_primitive(code)(x), code(tensor(x)))


def test_a_captured_tensor_keeps_its_memory_when_a_recording_assigns_to_its_data():
    weight = torch.tensor([1.0, 2.0, 3.0])

    def code(_, tensors):
        weight.data = weight.clamp(0, 2)
        return [tensors[0] * weight]

    with pytest.raises(TracingError, match=r"assigns to \.data"):
        graph_of(code, torch.ones(3))
    assert weight.tolist() == [1, 2, 3]


def assigned_to_a_literal(x):
    literal = torch.ones(3, device=x.device)
    literal.data = x.sin()
    return literal + 1


def pickled(x):
    return pickle.loads(pickle.dumps(x * 2))


@pytest.mark.parametrize("code", [assigned_to_a_literal, pickled, copy.copy, copy.deepcopy])
def test_code_that_needs_a_tensor_s_memory_runs_eagerly(code):
    x = normal(3)
    assert_close(make_primitive(code)(x), code(tensor(x)))


def test_is_set_to_sees_shared_memory():
    def code(_, tensors):
        (x,) = tensors
        assert [x.is_set_to(t) for t in (x, x.view(3, 3), x.T, x.clone())] == [1, 1, 0, 0]
        return []

    graph_of(code, torch.ones(3, 3))


def test_work_on_another_thread_is_no_graph():
    def code(_, tensors):
        results = []
        thread = threading.Thread(target=lambda: results.append(tensors[0].sin()))
        thread.start()
        thread.join()
        assert results[0].shape == (3,)
        return results

    with pytest.raises(TracingError, match="kept from an earlier trace"):
        graph_of(code, torch.ones(3))
