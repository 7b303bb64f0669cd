"""Image registration modelled on elastix. Run `python -m examples.registration`.

Start reading at `method.py`, which holds the estimation and the loop.
"""

from examples.registration.method import Registration, register
from examples.registration.pairs import mean_error, random_warp, resample, voxels

__all__ = [
    "Registration",
    "mean_error",
    "random_warp",
    "register",
    "resample",
    "voxels",
]
