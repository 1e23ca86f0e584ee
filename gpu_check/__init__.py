"""Makes the most of a few minutes on a GPU machine: `python3 -m gpu_check`, in the checkout.

Only child processes import JAX or torch, so nothing that happens on the device can stop this one.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
