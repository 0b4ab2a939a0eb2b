"""What changed between two compilations of a program, on which line, and in which pass."""

from covan_jax.findings import Finding
from covan_jax.regression.comparison import diff
from covan_jax.regression.result import Comparison

__all__ = ["Comparison", "Finding", "diff"]
