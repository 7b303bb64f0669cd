"""Optax optimizers that choose their own step sizes."""

from optax_adaptive._diagnostics import Diagnostics, diagnostics
from optax_adaptive._estimation.gain import estimate_gain
from optax_adaptive._estimation.scales import estimate_scales
from optax_adaptive._migration import migrate_state
from optax_adaptive._solvers.minimize import minimize
from optax_adaptive._solvers.result import (
    History,
    MinimizeResult,
    MinimizeState,
    StopReason,
)
from optax_adaptive._solvers.uncertainty import Uncertainty, estimate_uncertainty
from optax_adaptive._transforms.adaptive_gain.schedule import (
    AdaptiveGainState,
    reset_time,
)
from optax_adaptive._transforms.adaptive_gain.transform import (
    WithAdaptiveGainState,
    adaptive_sgd,
    scale_by_adaptive_gain,
    with_adaptive_gain,
)
from optax_adaptive._transforms.adaptive_soap.state import (
    AdaptiveSoapState,
    get_eval_params,
)
from optax_adaptive._transforms.adaptive_soap.transform import adaptive_soap
from optax_adaptive._transforms.adaptive_svrg import adaptive_svrg
from optax_adaptive._transforms.rotated_rprop import RotatedRpropState, rotated_rprop
from optax_adaptive._transforms.rprop.state import RpropState
from optax_adaptive._transforms.rprop.variants import (
    irprop_minus,
    irprop_plus,
    rprop_minus,
    rprop_plus,
    scale_by_rprop_plus,
)
from optax_adaptive._transforms.svrg import (
    SvrgState,
    refresh_anchor,
    svrg,
)

__all__ = [
    "AdaptiveGainState",
    "AdaptiveSoapState",
    "Diagnostics",
    "History",
    "MinimizeResult",
    "MinimizeState",
    "RotatedRpropState",
    "RpropState",
    "StopReason",
    "SvrgState",
    "Uncertainty",
    "WithAdaptiveGainState",
    "adaptive_sgd",
    "adaptive_soap",
    "adaptive_svrg",
    "diagnostics",
    "estimate_gain",
    "estimate_scales",
    "estimate_uncertainty",
    "get_eval_params",
    "irprop_minus",
    "irprop_plus",
    "migrate_state",
    "minimize",
    "refresh_anchor",
    "reset_time",
    "rotated_rprop",
    "rprop_minus",
    "rprop_plus",
    "scale_by_adaptive_gain",
    "scale_by_rprop_plus",
    "svrg",
    "with_adaptive_gain",
]

# Pickles store each class's module, so public classes must report the public one.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
