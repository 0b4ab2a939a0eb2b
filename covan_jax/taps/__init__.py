"""Source tensors in the optimised program. `locate` needs no JAX; `tapping` reads their values."""

from covan_jax.taps.location import Location, locate
from covan_jax.taps.selection import Selector

__all__ = ["Location", "Selector", "locate"]
