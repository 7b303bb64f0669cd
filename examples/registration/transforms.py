"""Rigid, affine and cubic B-spline transforms in 2-D and 3-D.

A transform maps a *lattice*, given as one vector of voxel coordinates per axis, to
positions of shape `(*lattice, ndim)`. On a lattice a B-spline is one small matrix
product per axis; at scattered points it would gather 4**ndim coefficients each.

Each transform has `identity()` for its initial parameters, `translate(params, shift)`,
`compute_bending_energy(params)`, and `refit_to_level(level, params)` to change the
pyramid level.
"""

import dataclasses
import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

# Samples per control point spacing, for refitting and for the bending energy integral.
SAMPLES_PER_SPACING = 16
# Discards control points that lie so far outside the image that they are undetermined.
REFIT_RCOND = 1e-4


def evaluate_cubic_bspline(x):
    """The cubic B-spline, which has support [-2, 2] and unit area."""
    x = abs(x)
    return ((2 - x).clip(0) ** 3 - 4 * (1 - x).clip(0) ** 3) / 6


def create_lattice_points(axes):
    return jnp.stack(jnp.meshgrid(*axes, indexing="ij"), axis=-1)


def multiply_along_axes(matrices, array):
    """Multiplies each of the last axes of `array` by its matrix."""
    first = array.ndim - len(matrices)
    for axis, matrix in enumerate(matrices, first):
        array = (array.swapaxes(axis, -1) @ matrix.T).swapaxes(axis, -1)
    return array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Affine:
    """A matrix about the image centre, then a shift."""

    shape: tuple[int, ...]

    def identity(self):
        ndim = len(self.shape)
        return {"matrix": np.eye(ndim, dtype="f4"), "shift": np.zeros(ndim, "f4")}

    def translate(self, params, shift):
        return {**params, "shift": params["shift"] + shift}

    def compute_matrix(self, params):
        return params["matrix"]

    def __call__(self, params, axes):
        centre = (np.array(self.shape, "f4") - 1) / 2
        points = create_lattice_points(
            [x - c for x, c in zip(axes, centre, strict=True)]
        )
        shift = jnp.broadcast_to(centre + params["shift"], points.shape)
        return points @ self.compute_matrix(params).T + shift

    def compute_bending_energy(self, params):
        return 0.0

    def refit_to_level(self, level, params):
        return self, params


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Rigid(Affine):
    """A rotation about the image centre, one angle per pair of axes, then a shift."""

    def identity(self):
        ndim = len(self.shape)
        angles = np.zeros(math.comb(ndim, 2), "f4")
        return {"angles": angles, "shift": np.zeros(ndim, "f4")}

    def compute_matrix(self, params):
        matrix = eye = np.eye(len(self.shape), dtype="f4")
        planes = itertools.combinations(eye, 2)
        for angle, (u, v) in zip(params["angles"], planes, strict=True):
            plane = np.outer(u, u) + np.outer(v, v)
            generator = np.outer(v, u) - np.outer(u, v)
            rotation = eye + (jnp.cos(angle) - 1) * plane + jnp.sin(angle) * generator
            matrix = rotation @ matrix
        return matrix


@functools.partial(
    jax.tree_util.register_dataclass,
    meta_fields=["shape"],
    data_fields=["final_spacing", "spacing", "smoothers", "stiffness"],
)
@dataclasses.dataclass
class BSpline:
    """A smooth displacement with a control point every `spacing` voxels.

    The control points are a smoothed copy of the parameters. Every spline on the grid
    is still representable, but gradient steps propagate the displacement of edges into
    adjacent homogeneous regions.

    Coarse levels space the same array of control points wider, so that the outer
    ones fall outside the image. No shape changes, and all levels share one compiled
    program.
    """

    shape: tuple[int, ...]
    final_spacing: float
    spacing: float
    smoothers: list
    stiffness: list | None = None

    @classmethod
    def create(cls, shape, spacing, smoothing=1.0):
        smoothers = []
        for n in shape:
            differences = np.diff(np.eye(math.ceil((n - 1) / spacing) + 3), axis=0)
            eigenvalues, eigenvectors = np.linalg.eigh(differences.T @ differences)
            damped = eigenvectors / np.sqrt(1 + smoothing * eigenvalues)
            smoothers.append((damped @ eigenvectors.T).astype("f4"))
        return cls(shape, float(spacing), float(spacing), smoothers)

    def identity(self):
        return np.zeros((len(self.shape), *map(len, self.smoothers)), "f4")

    def translate(self, params, shift):
        return params + shift.reshape(-1, *[1] * len(self.shape))

    def compute_bases(self, axes):
        """Returns, per axis, the weight of each parameter at each coordinate."""
        bases = []
        for x, n, smoother in zip(axes, self.shape, self.smoothers, strict=True):
            knots = np.arange(len(smoother), dtype="f4") - (len(smoother) - 1) / 2
            x = (x - (n - 1) / 2) / self.spacing
            bases.append(evaluate_cubic_bspline(x[:, None] - knots[None]) @ smoother)
        return bases

    def __call__(self, params, axes):
        displacement = multiply_along_axes(self.compute_bases(axes), params)
        return create_lattice_points(axes) + jnp.moveaxis(displacement, 0, -1)

    def compute_bending_energy(self, params):
        """Returns the mean over the image of all squared second derivatives."""
        half_gradient = jax.vmap(multiply_along_axes, (0, None))(
            self.stiffness, params
        ).sum(0)
        # The form is symmetric, so this has its value and gradient at half the cost.
        half_gradient, detached_params = jax.lax.stop_gradient((half_gradient, params))
        return jnp.sum(half_gradient * (2 * params - detached_params))

    def refit_to_level(self, level, params):
        """Returns the grid of a pyramid level, and `params` refitted to that grid."""
        new = dataclasses.replace(self, spacing=self.final_spacing * 2 ** (level / 2))
        sample_spacing = self.final_spacing / SAMPLES_PER_SPACING
        axes = [
            np.arange(sample_spacing / 2, n - 1, sample_spacing) for n in self.shape
        ]
        pairs = list(itertools.combinations_with_replacement(range(len(axes)), 2))
        refit_matrices, new.stiffness = [], []
        for axis, (old, basis) in enumerate(
            zip(self.compute_bases(axes), new.compute_bases(axes), strict=True)
        ):
            refit_matrices.append(
                np.linalg.lstsq(basis, old, rcond=REFIT_RCOND)[0].astype("f4")
            )
            derivatives = [
                np.diff(basis, order, axis=0) / sample_spacing**order
                for order in range(3)
            ]
            grams = np.array(
                [
                    differences.T @ differences / len(differences)
                    for differences in derivatives
                ],
                "f4",
            )
            # Each mixed derivative occurs twice.
            grams[1] *= math.sqrt(2)
            new.stiffness.append(grams[[pair.count(axis) for pair in pairs]])
        return new, multiply_along_axes(refit_matrices, np.asarray(params))
