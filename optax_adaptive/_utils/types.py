"""Type aliases."""

from typing import Any

import jax
import numpy as np

type PyTree = Any
type Scalar = float | jax.Array
type Numeric = float | np.generic | np.ndarray | jax.Array
type Shape = tuple[int, ...]
type KeyPath = tuple[Any, ...]
