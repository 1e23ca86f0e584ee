"""What only a GPU can show."""

import threading

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn

from jaxtorch_prim import make_primitive
from support import assert_close, normal, run_python, tensor

pytestmark = pytest.mark.gpu

# Some tens of milliseconds.
SLEEP_CYCLES = 10**8


def slowly(x):
    """Returns `x`, read only after other work."""
    busy = jnp.full((1024, 1024), x[0])
    for _ in range(8):
        busy = jnp.tanh(busy @ busy)
    return jnp.where(busy[0, 0] > 2, 0, x)


def test_a_call_between_slow_jax_work_is_right_in_every_round(backend):
    f = make_primitive(lambda x: 2 * x + 1, backend=backend)
    produce, consume = jax.jit(slowly), jax.jit(lambda y: (y - 1) / 2 + 1)
    in_one_program = jax.jit(lambda x: consume(f(slowly(x))))
    x, rounds = jnp.zeros(2**16), []
    for n in range(500):
        x = in_one_program(x) if n % 2 else consume(f(produce(x)))
        rounds.append(x)
    assert all((result == n + 1).all() for n, result in enumerate(rounds))


def test_a_call_does_not_wait_for_the_whole_device(backend):
    module, x = nn.Linear(8, 8).cuda(), normal(4, 8)
    f = jax.jit(make_primitive(module, backend=backend))
    # The first calls load kernels and allocate, which may synchronise.
    for _ in range(3):
        f(x).block_until_ready()
    unrelated = torch.cuda.Stream()
    with torch.cuda.stream(unrelated):
        torch.cuda._sleep(50 * SLEEP_CYCLES)
    result = f(x).block_until_ready()
    assert not unrelated.query()
    unrelated.synchronize()
    assert_close(result, module(tensor(x)))


@pytest.fixture(params=["default stream", "side stream"])
def stream(request):
    chosen = torch.cuda.Stream() if request.param == "side stream" else torch.cuda.default_stream()
    with torch.cuda.stream(chosen):
        yield chosen


def scale_module():
    module = nn.Linear(1, 1, bias=False).cuda().requires_grad_(False)
    module.weight.fill_(0)
    return module


def test_a_call_sees_a_weight_updated_just_before_it(backend, stream):
    module, x = scale_module(), jnp.ones(1)
    f = make_primitive(module, backend=backend)
    for n in range(1, 4):
        # Long enough to outlast the tracing and compilation that a new weight causes.
        torch.cuda._sleep(20 * SLEEP_CYCLES)
        module.weight.fill_(n)
        assert f(x).item() == n
        assert torch.cuda.current_stream() == stream


def test_a_compiled_call_comes_between_two_writes_to_a_weight(backend, stream):
    module, x = scale_module(), jnp.ones(1)
    f = make_primitive(module, backend=backend)
    call, results = jax.jit(lambda x: f(slowly(x))), []
    call(x).block_until_ready()
    for n in range(10):
        torch.cuda._sleep(SLEEP_CYCLES // 10)
        # Through .data, which no version counter sees: only the streams' order protects these.
        module.weight.data.fill_(n)
        results.append(call(x))
        module.weight.data.fill_(-1)
    assert [result.item() for result in results] == list(range(10))


def test_a_kernel_on_stream_zero_is_ordered_with_sync_default_stream():
    def code(x):
        doubled = 2 * x
        out = torch.empty_like(x)
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(SLEEP_CYCLES // 10)
            torch.add(doubled, 1, out=out)
        return 3 * out

    f = make_primitive(code, backend="eager", sync_default_stream=True)
    call = jax.jit(lambda x: f(slowly(x)) - 3)
    results = [call(jnp.full(2**16, float(n))) for n in range(20)]
    assert all((result == 6 * n).all() for n, result in enumerate(results))


def test_item_between_matmuls_works_in_a_while_loop():
    def step(x):
        y = x @ x.mT
        return (y / y.norm().item()) @ x + x / 2

    f, start = make_primitive(step), normal(16, 16)

    @jax.jit
    def loop(x, steps):
        return jax.lax.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]

    expected = tensor(start)
    for _ in range(6):
        expected = step(expected)
    assert_close(loop(start, 6), expected, rtol=1e-4, atol=1e-5)


def test_a_triton_kernel_inside_a_function_gives_its_value_and_gradient():
    import triton
    import triton.language as tl

    @triton.jit
    def multiply_kernel(a, b, out, count, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = offsets < count
        tl.store(out + offsets, tl.load(a + offsets, inside) * tl.load(b + offsets, inside), inside)

    def multiply(a, b):
        out, count = torch.empty_like(a), a.numel()
        multiply_kernel[(triton.cdiv(count, 256),)](a, b.contiguous(), out, count, BLOCK=256)
        return out

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return multiply(x, x)

        @staticmethod
        def backward(ctx, cotangent):
            return 2 * multiply(*ctx.saved_tensors, cotangent)

    f, x = make_primitive(lambda x: Square.apply(x)), normal(1000)
    assert_close(jax.jit(f)(x), x**2)
    assert_close(jax.jit(jax.grad(lambda x: f(x).sum()))(x), 2 * x)


@pytest.mark.parametrize("out_shapes", [None, lambda x: x], ids=["inferred", "declared"])
def test_running_out_of_memory_names_preallocation(backend, out_shapes):
    def greedy(x):
        return x + x[0].expand(2**40).contiguous()[-1]

    with pytest.raises(Exception, match="XLA_PYTHON_CLIENT_PREALLOCATE"):
        make_primitive(greedy, backend=backend, out_shapes=out_shapes)(
            normal(4)
        ).block_until_ready()
    assert_close(make_primitive(torch.neg)(normal(4)), -normal(4))


def test_a_module_on_the_cpu_with_arrays_on_the_gpu_names_both(backend):
    f = make_primitive(nn.Linear(3, 2), backend=backend)
    with pytest.raises(Exception, match=r"is on cpu, but the call runs on cuda"):
        f(normal(4, 3)).block_until_ready()


def test_backward_runs_on_the_calling_thread_and_xlas_stream():
    streams = {}

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            streams["forward"] = threading.get_ident(), torch.cuda.current_stream().cuda_stream
            return 2 * x

        @staticmethod
        def backward(ctx, cotangent):
            streams["backward"] = threading.get_ident(), torch.cuda.current_stream().cuda_stream
            return 2 * cotangent

    f = make_primitive(lambda x: Spy.apply(x), backend="eager")
    assert_close(jax.jit(jax.grad(lambda x: f(x).sum()))(normal(3)), jnp.full(3, 2.0))
    assert streams["forward"] == streams["backward"]
    assert streams["forward"][1] != torch.cuda.default_stream().cuda_stream
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


@pytest.mark.parametrize("first", ["torch", "jax"])
def test_convolutions_work_whichever_framework_starts_first(first):
    done = run_python(
        """
        import os, sys
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

        def in_torch():
            import torch
            x = torch.ones(1, 8, 8, 8, device="cuda")
            return torch.conv2d(x, x).item()

        def in_jax():
            import jax
            x = jax.numpy.ones((1, 8, 8, 8))
            return jax.lax.conv(x, x, (1, 1), "VALID").item()

        try:
            for convolve in [in_torch, in_jax][:: 1 if sys.argv[1] == "torch" else -1]:
                assert convolve() == 512
        finally:
            # After a failure, this names the libraries that clash.
            from jaxtorch_prim.diagnostics import report
            report()
        """,
        first,
    )
    assert "All checks passed." in done.stdout, done.stdout
