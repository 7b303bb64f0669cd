"""The description of a family of fits."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

type Params = dict[str, Any]


class Sample(NamedTuple):
    """One data set of a family. All samples of a family have the same shapes.

    Attributes:
        data: The arrays passed to the loss after the parameters.
        initial: Where the reference solver starts: the true parameters, if known.
        guess: A user's starting values. Leaves left out get the optimum times
            log-normal noise.
    """

    data: tuple[np.ndarray, ...]
    initial: Params
    guess: Params | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """A model, with either `residuals` or a `loss`.

    Attributes:
        name: The identifier on the command line.
        draw_sample: Draws a data set from a NumPy generator.
        residuals: `residuals(params, *data)`, whose sum of squares is the loss.
        loss: `loss(params, *data)`, a negative log-likelihood unless `quantile` is set.
        convex: Whether every local minimum is global, from any start.
        linear: The leaves that may start at zero or far off. All, if `convex`.
        lower: Lower bounds of some leaves.
        upper: Upper bounds of some leaves.
        quantile: Marks a quantile regression, whose reference is a linear program.
        loss_slack: How far above the reference, relative to it, another local minimum
            still counts as a solution.
        held_out: Whether the family is excluded from tuning.
    """

    name: str
    draw_sample: Callable[[np.random.Generator], Sample]
    residuals: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None
    convex: bool = False
    linear: tuple[str, ...] = ()
    lower: Params = dataclasses.field(default_factory=dict)
    upper: Params = dataclasses.field(default_factory=dict)
    quantile: float | None = None
    loss_slack: float = 0.0
    held_out: bool = False

    @property
    def is_bounded(self) -> bool:
        return bool(self.lower or self.upper)

    def compute_loss(self, params: Params, *data: Any) -> Any:
        if self.loss is not None:
            return self.loss(params, *data)
        return jnp.sum(self.residuals(params, *data) ** 2)
