"""The fused LSTM layer as a scan. PyTorch unrolls the other recurrent layers itself."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxtorch_prim.backends.stablehlo.arrays import Array
from jaxtorch_prim.backends.stablehlo.rules.products import matmul
from jaxtorch_prim.backends.stablehlo.table import pulled_back, rule


def _lstm(reverse: bool, has_biases: bool, *tensors: Array) -> tuple[Array, Array, Array]:
    x, w_input, w_hidden, b_input, b_hidden, h_first, c_first = tensors

    def step(state: tuple[Array, Array], gates: Array) -> tuple[tuple[Array, Array], Array]:
        h, c = state
        enter, forget, new, leave = jnp.split(gates + matmul(h, w_hidden.T), 4, -1)
        c = lax.logistic(forget) * c + lax.logistic(enter) * jnp.tanh(new)
        h = lax.logistic(leave) * jnp.tanh(c)
        return (h, c), h

    gates = matmul(x, w_input.T) + (b_input + b_hidden if has_biases else 0)
    first = h_first.reshape(x.shape[1], -1), c_first.reshape(x.shape[1], -1)
    (h, c), outputs = lax.scan(step, first, gates, reverse=reverse)
    return outputs, h.reshape(h_first.shape), c.reshape(c_first.shape)


@rule("mkldnn_rnn_layer")
def _lstm_layer(reverse: bool, has_biases: bool, **given: Any) -> tuple[Array, ...]:
    names = "x", "weight0", "weight1", "weight2", "weight3", "hx_", "cx_"
    return _lstm(reverse, has_biases, *(given[name] for name in names))


@rule("mkldnn_rnn_layer_backward", is_needed=True)
def _lstm_layer_backward(reverse: bool, has_biases: bool, **given: Any) -> tuple[Array | None, ...]:
    names = "x", "weight1", "weight2", "weight3", "weight4", "hx_", "cx_tmp"
    cotangents = tuple(
        jnp.zeros_like(given[result]) if given[name] is None else given[name]
        for name, result in (("grad_output", "output"), ("grad_hy", "hy_"), ("grad_cy", "cy_"))
    )
    x, *weights, b_input, b_hidden, h, c = pulled_back(
        lambda *tensors: _lstm(reverse, has_biases, *tensors),
        cotangents,
        *(given[name] for name in names),
    )
    return x, *weights, *((b_input, b_hidden) if has_biases else (None, None)), h, c
