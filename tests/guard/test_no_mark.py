"""Tracing leaves torch, the generators and other threads as it found them."""

import queue
import random
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxtorch_prim import make_primitive
from support import assert_close, normal, run_python, tensor


def test_an_interrupt_at_any_moment_leaves_torch_working():
    run_python(
        """
        import random, signal, time
        import jax, torch
        from jaxtorch_prim import make_primitive

        def trace():
            f = make_primitive(lambda x: (x @ x).sin().sum())
            jax.eval_shape(jax.grad(f), jax.ShapeDtypeStruct((2, 2), "float32"))

        trace()
        start = time.perf_counter()
        trace()
        duration, interrupted = time.perf_counter() - start, 0
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        while interrupted < 200:
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, duration))
                trace()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            except ValueError as error:  # JAX's, if it was comparing the keys of a cache.
                assert "KeyboardInterrupt" in str(error)
            assert type(torch.ones(1)) is torch.Tensor and torch.is_grad_enabled()
        assert make_primitive(torch.neg)(jax.numpy.ones(())) == -1
        """
    )


@pytest.mark.parametrize("draw", [random.random, np.random.rand], ids=["python", "numpy"])
def test_another_threads_draws_are_neither_undone_nor_blamed(draw, any_backend):
    drawn, requests, replies = [], queue.Queue(), queue.Queue()

    def load():
        while requests.get():
            drawn.append(draw())
            replies.put(None)

    def pure(x):
        # It waits, so that the other thread surely draws during each run.
        requests.put(True)
        replies.get()
        return x.sin().sum()

    loader = threading.Thread(target=load)
    loader.start()
    try:
        gradient = jax.grad(make_primitive(pure, backend=any_backend))(normal(3))
        gradient.block_until_ready()
    finally:
        requests.put(False)
        loader.join()
    assert_close(gradient, jnp.cos(normal(3)))
    drawn.append(draw())
    assert len(set(drawn)) == len(drawn) > 2


@pytest.mark.parametrize("draw", [random.random, np.random.rand], ids=["python", "numpy"])
def test_the_codes_own_draws_are_undone(draw):
    def first_draw_after(action):
        random.seed(0), np.random.seed(0)
        action()
        return draw()

    f = make_primitive(lambda x: x * draw())
    assert first_draw_after(lambda: jax.eval_shape(f, normal(3))) == first_draw_after(lambda: None)


class Trainer:
    def __init__(self):
        self.batches, self.loaded, self.is_done = [], 0, threading.Event()

    def load(self):
        while not self.is_done.wait(0.001):
            self.batches.append(self.loaded)
            self.loaded += 1

    def loss(self, x):
        time.sleep(0.05)
        return x.sin()


def test_what_another_thread_stores_beside_the_code_stays():
    trainer, produced = Trainer(), []
    loader = threading.Thread(target=trainer.load)
    loader.start()
    try:
        jax.jit(make_primitive(trainer.loss))(normal(3))
        produced += trainer.batches
    finally:
        trainer.is_done.set()
        loader.join()
    assert len(produced) > 5
    assert trainer.batches == list(range(trainer.loaded))


needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


@needs_torchscript
def test_torchscript_that_has_never_run_still_trains_afterwards(backend):
    def second_derivative(function, x):
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    def plain(x):
        # TorchScript folds the operators on this constant when it first runs.
        return (x.sin() * x + (table * 2).flip(0)).tanh()

    table, x = tensor(normal(3, seed=1)), normal(3)
    scripted = torch.jit.trace(plain, tensor(x), check_trace=False)
    f = make_primitive(lambda x: scripted(x), backend=backend)
    expected = second_derivative(plain, tensor(x, requires_grad=True))
    slope = jax.grad(lambda x: f(x).sum())
    assert_close(jax.grad(lambda x: (slope(x) ** 2).sum())(x), expected, 1e-4, 1e-5)
    for _ in range(4):
        found = second_derivative(scripted, tensor(x, requires_grad=True))
        assert_close(found, expected, 1e-4, 1e-5)
