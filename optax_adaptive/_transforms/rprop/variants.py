"""The public Rprop variants, for exact gradients."""

import math

import optax

from optax_adaptive._transforms.rprop.transform import (
    FeasibleFn,
    RpropSettings,
    create_rprop,
)
from optax_adaptive._transforms.rprop.update_rule import SignChangeAction
from optax_adaptive._utils.bounds import Bounds
from optax_adaptive._utils.types import PyTree, Scalar


def rprop_plus(
    initial_step_size: PyTree = 0.01,
    *,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: PyTree = 0.0,
    max_step_size: PyTree = math.inf,
    lower: PyTree = None,
    upper: PyTree = None,
    is_feasible: FeasibleFn | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Rprop+: resilient backpropagation with weight backtracking, as in Shark.

    Each parameter has its own step size, and only the sign of the gradient is used:

        same sign:    size = min(size * eta_plus, max_step_size)
                      update = -sign(gradient) * size
        sign change:  size = max(size * eta_minus, min_step_size)
                      update = -previous update

    A sign change or a zero gradient clears the stored sign. Gradients must be exact:
    mini-batch noise drives the step sizes to zero. Put this last in a chain, and add no
    learning rate. With `update(..., value=loss)`, a step that made the loss non-finite
    is reverted and its size decreased.

    Args:
        initial_step_size: Size of the first update. This, both step size limits and
            both bounds may each be one number, or given per leaf or per element.
        eta_minus: Step size decrease factor, between 0 and 1.
        eta_plus: Step size increase factor, above 1.
        min_step_size: Lower limit of the step size; at least the smallest normal float.
        max_step_size: Upper limit; at most the square root of the largest float.
        lower: Lower bounds; None leaves a leaf unbounded. Updates are clipped, so a
            parameter reaches its bound and can leave it on the next step.
        upper: Upper bounds.
        is_feasible: Shark's constraint. It maps the proposed parameters to one boolean,
            or one per element. An infeasible update is set to zero, and its step size
            decreases. The initial point must be feasible.

    Returns:
        A transformation whose state is an `RpropState`.

    Raises:
        ValueError: If a setting is out of range or does not match the parameters.

    References:
        Riedmiller and Braun, A direct adaptive method for faster backpropagation
        learning: the RPROP algorithm, ICNN 1993.

        Igel and Huesken, Empirical evaluation of the improved Rprop learning
        algorithms, Neurocomputing 50, 2003. It defines the other three variants.

    Examples:
        >>> tx = rprop_plus(1.0, eta_plus=1.5)
        >>> state, moves = tx.init(0.0), []
        >>> for grad, loss in [(1.0, 3.0), (1.0, 2.0), (-1.0, 1.0), (-1.0, 0.5)]:
        ...     update, state = tx.update(grad, state, value=loss)
        ...     moves.append(float(update))
        >>> moves
        [-1.0, -1.5, 1.5, 0.75]
    """
    bounds = Bounds(lower, upper)
    settings = RpropSettings(eta_minus, eta_plus, min_step_size, max_step_size, bounds)
    return create_rprop(SignChangeAction.UNDO, initial_step_size, settings, is_feasible)


def rprop_minus(
    initial_step_size: PyTree = 0.01,
    *,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: PyTree = 0.0,
    max_step_size: PyTree = math.inf,
    lower: PyTree = None,
    upper: PyTree = None,
    is_feasible: FeasibleFn | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Rprop-: resilient backpropagation without backtracking, as in Shark.

    On a sign change the parameter moves by the decreased step size.
    Arguments, state and references are those of `rprop_plus`.

    Examples:
        >>> tx = rprop_minus(1.0, eta_plus=1.5)
        >>> state, moves = tx.init(0.0), []
        >>> for grad, loss in [(1.0, 3.0), (1.0, 2.0), (-1.0, 1.0), (-1.0, 0.5)]:
        ...     update, state = tx.update(grad, state, value=loss)
        ...     moves.append(float(update))
        >>> moves
        [-1.0, -1.5, 0.75, 1.125]
    """
    bounds = Bounds(lower, upper)
    settings = RpropSettings(eta_minus, eta_plus, min_step_size, max_step_size, bounds)
    return create_rprop(SignChangeAction.MOVE, initial_step_size, settings, is_feasible)


def irprop_plus(
    initial_step_size: PyTree = 0.01,
    *,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: PyTree = 0.0,
    max_step_size: PyTree = math.inf,
    lower: PyTree = None,
    upper: PyTree = None,
    is_feasible: FeasibleFn | None = None,
) -> optax.GradientTransformationExtraArgs:
    """iRprop+: backtracks only if the loss increased. Needs `update(..., value=loss)`.

    On a sign change the last update is reverted if the loss increased, and the update
    is zero otherwise.
    Arguments, state and references are those of `rprop_plus`.

    Examples:
        >>> tx = irprop_plus(1.0, eta_plus=1.5)
        >>> state, moves = tx.init(0.0), []
        >>> for grad, loss in [(1.0, 3.0), (1.0, 2.0), (-1.0, 1.0), (-1.0, 0.5)]:
        ...     update, state = tx.update(grad, state, value=loss)
        ...     moves.append(float(update))
        >>> moves
        [-1.0, -1.5, 0.0, 0.75]
    """
    bounds = Bounds(lower, upper)
    settings = RpropSettings(eta_minus, eta_plus, min_step_size, max_step_size, bounds)
    return create_rprop(
        SignChangeAction.UNDO_IF_LOSS_INCREASED,
        initial_step_size,
        settings,
        is_feasible,
    )


def irprop_minus(
    initial_step_size: PyTree = 0.01,
    *,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: PyTree = 0.0,
    max_step_size: PyTree = math.inf,
    lower: PyTree = None,
    upper: PyTree = None,
    is_feasible: FeasibleFn | None = None,
) -> optax.GradientTransformationExtraArgs:
    """iRprop-: the update is zero on a sign change, as in `torch.optim.Rprop`.

    Arguments, state and references are those of `rprop_plus`.

    Examples:
        >>> tx = irprop_minus(1.0, eta_plus=1.5)
        >>> state, moves = tx.init(0.0), []
        >>> for grad, loss in [(1.0, 3.0), (1.0, 2.0), (-1.0, 1.0), (-1.0, 0.5)]:
        ...     update, state = tx.update(grad, state, value=loss)
        ...     moves.append(float(update))
        >>> moves
        [-1.0, -1.5, 0.0, 0.75]
    """
    bounds = Bounds(lower, upper)
    settings = RpropSettings(eta_minus, eta_plus, min_step_size, max_step_size, bounds)
    return create_rprop(
        SignChangeAction.PAUSE, initial_step_size, settings, is_feasible
    )


def scale_by_rprop_plus(
    initial_step_size: PyTree = 0.01,
    *,
    eta_minus: Scalar = 0.5,
    eta_plus: Scalar = 1.2,
    min_step_size: PyTree = 0.0,
    max_step_size: PyTree = math.inf,
) -> optax.GradientTransformationExtraArgs:
    """`rprop_plus` with the sign of the gradient kept, and without constraints.

    Follow it with `optax.scale(-1)` or another constant factor. With a varying factor,
    backtracking no longer returns to the previous point.
    Arguments, state and references are those of `rprop_plus`.

    Examples:
        >>> tx = scale_by_rprop_plus(0.25)
        >>> print(tx.update(7.0, tx.init(0.0))[0])
        0.25
    """
    settings = RpropSettings(eta_minus, eta_plus, min_step_size, max_step_size)
    return create_rprop(
        SignChangeAction.UNDO, initial_step_size, settings, keep_sign=True
    )
