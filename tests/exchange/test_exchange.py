import contextlib
import gc
import resource
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from jaxtorch_prim.exchange import arrays as exchange
from jaxtorch_prim.exchange.arrays import to_jax, to_torch
from jaxtorch_prim.exchange.dtypes import SHARED_DTYPES
from support import DEVICE, normal, run_python


def counting(*shape):
    return torch.arange(np.prod(shape), dtype=torch.float32, device=DEVICE).reshape(shape)


def complex_matrix():
    return torch.full((3, 2), 2 + 5j, device=DEVICE)


def assert_same(array, tensor):
    expected = tensor.detach().cpu().resolve_conj().resolve_neg().clone().numpy()
    np.testing.assert_array_equal(array, expected, strict=True)
    np.testing.assert_array_equal(jax.jit(jnp.ravel)(array), expected.ravel())


SHAREABLE = {
    "dense": lambda: counting(4, 6),
    "transposed": lambda: counting(4, 6).T,
    "channels last": lambda: counting(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "one row": lambda: counting(1, 3),
    "one row with any stride": lambda: counting(4, 6)[:1, :3],
    "one column": lambda: counting(1, 3).T,
    "aligned offset": lambda: counting(64)[16:],
    "0-d": lambda: counting(1)[0],
    "Parameter": lambda: torch.nn.Parameter(counting(4, 6)),
    "in a graph": lambda: counting(4, 6).requires_grad_() * 2,
}
UNSHAREABLE = {
    "stepped": (lambda: counting(4, 6)[:, ::2], "gaps"),
    "expanded": (lambda: counting(1, 6).expand(4, 6), "repeat"),
    "overlapping": (lambda: counting(8).unfold(0, 4, 1), "repeat"),
    "offset by one element": (lambda: counting(9)[1:], "multiple of"),
    "conjugate": (lambda: complex_matrix().conj(), "conjugated"),
    "negative": (lambda: complex_matrix().conj().imag, "negated"),
    "dense negative": (lambda: torch._neg_view(counting(4)), "negated"),
    "zero tensor": (lambda: torch._efficientzerotensor(3, device=DEVICE), "ZeroTensor"),
}


@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.parametrize("case", SHAREABLE)
def test_to_jax_shares_unless_told_to_copy(case, copy):
    tensor = SHAREABLE[case]()
    array = to_jax(tensor, copy=copy)
    assert_same(array, tensor)
    assert (array.unsafe_buffer_pointer() == tensor.data_ptr()) == (not copy)
    assert torch.equal(to_torch(array), tensor)


@pytest.mark.parametrize("case", UNSHAREABLE)
def test_to_jax_copies_what_it_cannot_share(case):
    make, reason = UNSHAREABLE[case]
    assert_same(to_jax(make()), make())
    assert_same(to_jax(make(), copy=True), make())
    with pytest.raises(ValueError, match=rf"tree\['w'\].*{reason}.*copy=None"):
        to_jax({"w": make()}, copy=False)


def test_a_conjugate_keeps_its_sign():
    z = torch.tensor(2 + 5j, device=DEVICE).conj()
    assert to_jax((z, z.imag)) == (2 - 5j, -5)


@pytest.mark.parametrize("copy", [None, False, True])
def test_empty_arrays(copy):
    for tensor in counting(0, 3), counting(4, 6)[1:1, 1::2], complex_matrix().conj()[:0]:
        array = to_jax(tensor, copy=copy)
        assert_same(array, tensor)
        assert to_torch(array, copy=copy).shape == tensor.shape


@pytest.mark.parametrize("copy", [None, False, True])
def test_to_torch_shares_unless_told_to_copy(copy):
    array = normal(4, 6)
    tensor = to_torch(array, copy=copy)
    assert_same(array, tensor)
    assert tensor.device.type == DEVICE.type
    assert (array.unsafe_buffer_pointer() == tensor.data_ptr()) == (not copy)


@pytest.mark.parametrize("name", sorted(SHARED_DTYPES))
def test_every_shared_dtype_keeps_its_bits(name, x64):
    dtype = getattr(torch, name)
    limit = 2 if name == "bool" else 256
    raw = torch.randint(limit, (64, 128 * dtype.itemsize), dtype=torch.uint8, device=DEVICE)
    tensor = raw.view(dtype)
    expected = raw.cpu().numpy().view(jnp.dtype(name))
    for view, values in (tensor, expected), (tensor.T, expected.T):
        for copy in None, True:
            array = to_jax(view, copy=copy)
            assert array.dtype == name
            assert np.asarray(array).tobytes() == values.tobytes()
    back = to_torch(to_jax(tensor), copy=True)
    assert back.dtype == dtype
    assert torch.equal(back.view(torch.uint8), raw)


def test_pytrees_keep_their_structure_and_other_leaves():
    state = torch.nn.Linear(2, 3, device=DEVICE).state_dict()
    there = to_jax({"state": state, "rest": [None, "text", 3, (counting(2),)]})
    assert list(there["state"]) == ["weight", "bias"]
    assert there["rest"][:3] == [None, "text", 3]
    assert isinstance(there["rest"][3][0], jax.Array)
    torch.testing.assert_close(to_torch(there)["state"], state)


@pytest.mark.parametrize(
    ("dtype", "fitting", "overflowing"),
    [
        (torch.int64, [-(2**31), 2**31 - 1], [2**31, -(2**31) - 1, 2**40 + 1]),
        (torch.uint64, [0, 2**32 - 1], [2**32, 2**64 - 1]),
    ],
)
def test_integers_narrow_only_when_they_fit(dtype, fitting, overflowing):
    tensor = torch.tensor(fitting, dtype=dtype, device=DEVICE)
    assert to_jax(tensor).tolist() == fitting
    assert to_jax(tensor).dtype.itemsize == 4
    assert to_jax(tensor.expand(2, 2).T).T.tolist() == [fitting] * 2
    with pytest.raises(ValueError, match="x64 is off"):
        to_jax(tensor, copy=False)
    for value in overflowing:
        tensor = torch.tensor(value, dtype=dtype, device=DEVICE)
        with pytest.raises(OverflowError, match="jax_enable_x64"):
            to_jax(tensor)
        with jax.enable_x64():
            assert to_jax(tensor, copy=False).item() == value


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_floats_are_never_rounded(dtype):
    with pytest.raises(TypeError, match=r"would round.*jax_enable_x64"):
        to_jax(torch.ones(2, dtype=dtype, device=DEVICE))


def test_a_64_bit_array_reaches_torch_whole_with_x64_off():
    with jax.enable_x64():
        array = jnp.array([2**40 + 1])
    assert to_torch(array).item() == to_torch(array, copy=True).item() == 2**40 + 1


def test_arrays_that_torch_cannot_take():
    with pytest.raises(TypeError, match=r"tree\[0\] is a JAX tracer.*make_primitive"):
        jax.jit(lambda x: to_torch([x]))(1.0)
    with pytest.raises(TypeError, match="int4"):
        to_torch(jnp.zeros(2, jnp.int4))
    with pytest.raises(TypeError, match=r"random key.*rng="):
        to_torch(jax.random.key(0))
    with pytest.raises(TypeError, match="copy must be"):
        to_torch(normal(2), copy="yes")


@pytest.mark.parametrize("spec", [jax.P("x"), jax.P()])
def test_sharded_arrays_are_refused_and_their_shards_are_not(spec):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    array = jax.device_put(np.ones(8, np.float32), jax.NamedSharding(mesh, spec))
    with pytest.raises(ValueError, match=r"4 devices.*device_put"):
        to_torch(array)
    assert all(t.all() for t in to_torch([shard.data for shard in array.addressable_shards]))


def test_tensors_that_jax_cannot_take():
    with pytest.raises(TypeError, match="to_dense"):
        to_jax(torch.eye(2).to_sparse())
    with pytest.raises(TypeError, match="to_padded_tensor"):
        to_jax(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged))
    with pytest.raises(ValueError, match="is on meta"):
        to_jax(torch.ones(2, device="meta"))
    with pytest.raises(TypeError, match="no memory of its own"):
        to_jax(FakeTensorMode().from_tensor(torch.ones(2)))
    with pytest.raises(TypeError, match="make_torch_function"):
        torch.vmap(to_jax)(torch.ones(2, 2))


def test_a_tensor_can_be_a_constant_of_a_jitted_function():
    assert jax.jit(lambda x: x + to_jax(counting(4)[::2]))(1.0).tolist() == [1, 3]


def test_values_outlive_their_source():
    array, tensor = to_jax(torch.full((4096,), 7.0, device=DEVICE)), to_torch(jnp.full(4096, 8.0))
    deleted = jnp.full(4096, 9.0)
    survivor = to_torch(deleted)
    deleted.delete()
    gc.collect()
    _ = [(torch.zeros(4096, device=DEVICE), jnp.zeros(4096)) for _ in range(50)]
    assert (array == 7).all() and (tensor == 8).all() and (survivor == 9).all()


def test_donating_a_shared_array_leaves_the_tensor_alone():
    array = jnp.ones(4096)
    tensor = to_torch(array)
    # On a CPU XLA copies the array, and on a GPU it refuses.
    refusal = pytest.raises(Exception, match="external reference")
    with refusal if tensor.is_cuda else contextlib.nullcontext():
        assert (jax.jit(lambda x: x + 1, donate_argnums=0)(array) == 2).all()
    assert (tensor == 1).all()


def test_dropping_the_array_frees_the_tensor():
    tensor = torch.ones(64)
    storage = weakref.ref(tensor.untyped_storage())
    array = to_jax(tensor)
    del tensor
    assert storage() is not None
    del array
    assert storage() is None


def used_bytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() + torch.cuda.memory_allocated()


def test_memory_stays_flat():
    def exchange(rounds):
        for n in range(rounds):
            tensor = to_torch(to_jax(torch.full((4096,), float(n), device=DEVICE)))
            assert tensor[-1] == n

    exchange(500)
    before = used_bytes()
    exchange(10_000)
    # A leak of the arrays would be 160 MB.
    assert used_bytes() - before < 8e6


def test_a_copy_is_taken_before_the_call_returns():
    busy = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, y: jnp.tanh(y @ y), x))
    matrix = normal(256, 256)
    for _ in range(10):
        tensor = torch.ones(2**18, device=DEVICE)
        pending = busy(matrix)
        array = to_jax(tensor, copy=True)
        tensor.zero_()
        assert (array == 1).all()
        assert_same(pending, to_torch(busy(matrix)))


def test_import_starts_no_backend_and_exit_survives_pending_reads():
    run_python("""
        import jax, jax.numpy as jnp, torch
        from jaxtorch_prim.exchange.arrays import to_jax
        import jaxtorch_prim.jax_in_torch.torch_function

        jax.config.update("jax_num_cpu_devices", 2)  # Raises once a backend has started.
        busy = jax.jit(lambda x: jax.lax.fori_loop(0, 10, lambda _, y: jnp.tanh(y @ y), x))
        for _ in range(8):
            busy(to_jax(torch.ones(512, 512)))
    """)


def test_the_protocol_that_gpu_tensors_go_through_shares_and_frees():
    source = torch.arange(64.0)
    storage = weakref.ref(source.untyped_storage())
    array = jax.dlpack.from_dlpack(exchange._Guarded(source), copy=False)
    assert array.unsafe_buffer_pointer() == source.data_ptr()
    del source
    assert storage() is not None and array[63] == 63
    del array
    gc.collect()
    assert storage() is None
