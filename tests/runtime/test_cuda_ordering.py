"""How a call is ordered against torch's streams, on stand-ins that track what follows what."""

import contextlib
import types

import pytest
import torch

from jaxtorch_prim.backends.registry import BACKENDS
from jaxtorch_prim.programs.origin import CallLayout, Options, Origin
from jaxtorch_prim.runtime import cuda
from jaxtorch_prim.snapshot.snapshot import Snapshot

GPU = torch.device("cuda", 1)
SIDE_HANDLE = 0xB000


class Stream:
    def __init__(self):
        # The work that is sure to be over before anything enqueued now starts.
        self.after = set()

    def enqueue(self, name):
        before = set(self.after)
        self.after.add(name)
        return before

    def wait_stream(self, other):
        self.after |= other.after


class Streams:
    def __init__(self):
        self.xla, self.default, self.side = Stream(), Stream(), Stream()
        self.current, self.caller = self.xla, 0

    @contextlib.contextmanager
    def switch(self, stream):
        previous, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = previous


@pytest.fixture
def streams(monkeypatch):
    made = Streams()
    stand_ins = {
        "current_stream": lambda device: {GPU: made.current}[device],
        "default_stream": lambda device: {GPU: made.default}[device],
        "get_stream_from_external": lambda *key: {(SIDE_HANDLE, GPU): made.side}[key],
        "stream": made.switch,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(cuda.native, "caller_stream", lambda: made.caller)
    return made


def ordered(run, *, weights=False, unwatched=False, sync=False):
    options = Options("f", BACKENDS["auto"], sync_default_stream=sync)
    origin = Origin(options, CallLayout(), "cuda", Snapshot())
    origin.snapshot.add_run([torch.ones(1)] if weights else [], ())
    return cuda.ordered(run, origin, GPU, unwatched)


def test_a_call_on_operands_alone_needs_no_events():
    assert ordered(torch.sin) is torch.sin


@pytest.mark.parametrize("reason", ["weights", "unwatched", "sync"])
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_call_comes_between_torchs_earlier_and_later_work(streams, reason, on_side_stream):
    streams.caller = SIDE_HANDLE if on_side_stream else 0
    streams.xla.enqueue("producer")
    streams.default.enqueue("default update")
    streams.side.enqueue("side update")
    before = set()

    def run():
        before.update(streams.current.enqueue("call"))
        return []

    ordered(run, **{reason: True})()
    assert before == {"producer", "default update", *["side update"] * on_side_stream}
    assert "call" in streams.xla.after
    assert "call" in streams.default.after
    assert ("call" in streams.side.after) == on_side_stream


def test_the_callers_stream_is_looked_up_for_each_call(streams):
    call = ordered(lambda x: [x, streams.current], weights=True)
    streams.side.enqueue("update")
    assert call(1) == [1, streams.xla]
    assert "update" not in streams.xla.after
    streams.caller = SIDE_HANDLE
    call(1)
    assert "update" in streams.xla.after


@pytest.mark.parametrize("reason", ["weights", "sync"])
def test_work_enqueued_before_a_failure_is_still_waited_for(streams, reason):
    streams.caller = SIDE_HANDLE

    def run():
        streams.current.enqueue("call")
        raise KeyError

    with pytest.raises(KeyError):
        ordered(run, **{reason: True})()
    assert all("call" in stream.after for stream in (streams.xla, streams.default, streams.side))
    assert streams.current is streams.xla


def test_a_kernel_on_stream_zero_keeps_its_place_among_the_calls_operators(streams):
    def run():
        streams.current.enqueue("first operator")
        assert "first operator" in streams.default.enqueue("kernel")
        assert "kernel" in streams.current.enqueue("last operator")
        return []

    ordered(run, sync=True)()
    assert streams.current is streams.xla
    assert "last operator" in streams.xla.after


def test_results_made_on_stream_zero_are_kept_until_xlas_stream_has_read_them(streams):
    users = []
    results = [types.SimpleNamespace(device=GPU, record_stream=users.append), torch.ones(1)]
    assert ordered(lambda: results, sync=True)() is results
    assert users == [streams.xla]


@pytest.mark.parametrize("version, available", [(None, False), ("13.0", False), (None, True)])
def test_cuda_is_left_alone_without_a_device_or_on_rocm(monkeypatch, version, available):
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "init", lambda: pytest.fail("CUDA was started"))
    cuda.prepare.__wrapped__()


def test_cuda_is_started_before_the_handler_gets_the_shim(monkeypatch):
    steps = []
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: steps.append("init"))
    monkeypatch.setattr(cuda, "shim_addresses", lambda: [1, 2, 3])
    monkeypatch.setattr(cuda.native, "use_cuda_shim", lambda *addresses: steps.append(addresses))
    cuda.prepare.__wrapped__()
    assert steps == ["init", (1, 2, 3)]


def test_a_missing_shim_function_is_an_error_and_no_null_address():
    with pytest.raises(AttributeError, match="aoti_torch_no_such_function"):
        cuda.address_in("libtorch_cpu.so", "aoti_torch_no_such_function")
