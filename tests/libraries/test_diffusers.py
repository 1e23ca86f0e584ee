"""Small random diffusers models and schedulers."""

import diffusers
import jax
import jax.numpy as jnp
import pytest
from comparing import assert_value_and_gradient, close

from jaxtorch_prim import errors, make_primitive
from support import normal, tensor


def test_a_vae_on_one_image():
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4).eval()
    assert_value_and_gradient(vae, lambda vae, x: vae(x).sample, normal(1, 3, 8, 8))


def test_a_unet_on_one_image():
    unet = diffusers.UNet2DModel(
        block_out_channels=(8, 8),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    ).eval()
    args = normal(1, 3, 8, 8), jnp.array([5])
    assert_value_and_gradient(unet, lambda unet, x, t: unet(x, t).sample, *args)


def prepared(kind):
    scheduler = getattr(diffusers, kind)()
    scheduler.set_timesteps(5)
    return scheduler


def stepper(scheduler):
    return lambda noise, t, x: scheduler.step(noise, t, x).prev_sample


def denoised(step, times, convert):
    x = convert(normal(1, 3, 4, 4))
    for seed, t in enumerate(times):
        x = step(convert(normal(1, 3, 4, 4, seed=seed + 1)), t, x)
    return x


STATEFUL = ["EulerDiscreteScheduler", "DPMSolverMultistepScheduler", "PNDMScheduler"]


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_scheduler_that_counts_its_steps_is_refused_by_name(kind):
    scheduler, twin = prepared(kind), prepared(kind)
    with pytest.raises(errors.UnsupportedCodeError, match=r"_step_index|counter|ets|cur_"):
        f = make_primitive(stepper(scheduler))
        jax.jit(lambda: denoised(f, scheduler.timesteps.tolist(), jnp.asarray))()
    # Tracing has left no mark, and direct calls keep the state as PyTorch does.
    found = denoised(f, scheduler.timesteps.tolist(), jnp.asarray)
    close(found, denoised(stepper(twin), twin.timesteps, tensor))


@pytest.mark.parametrize("kind", STATEFUL)
def test_it_runs_with_has_side_effect(kind):
    scheduler, twin = prepared(kind), prepared(kind)
    f = make_primitive(stepper(scheduler), has_side_effect=True, out_shapes=lambda n, t, x: x)
    found = denoised(f, scheduler.timesteps.tolist(), jnp.asarray)
    close(found, denoised(stepper(twin), twin.timesteps, tensor))


def test_a_scheduler_without_state_is_accepted():
    scheduler = prepared("DDIMScheduler")
    times, f = scheduler.timesteps.tolist(), make_primitive(stepper(scheduler))
    found = jax.jit(lambda: denoised(f, times, jnp.asarray))()
    close(found, denoised(stepper(scheduler), times, tensor))


def test_a_whole_sampling_loop_in_one_call_is_accepted():
    scheduler = prepared("EulerDiscreteScheduler")

    def sample(x):
        scheduler.set_timesteps(5)
        for t in scheduler.timesteps:
            x = scheduler.step(scheduler.scale_model_input(x, t).sin(), t, x).prev_sample
        return x

    f = make_primitive(sample)
    for x in (normal(1, 3, 4, 4), normal(1, 3, 4, 4, seed=1)):
        close(f(x).block_until_ready(), sample(tensor(x)))
