"""Relates two programs on the same inputs, and finds where their values part."""

from covan_jax.verification.against.programs import verify_against
from covan_jax.verification.against.verdict import Equivalence

__all__ = ["Equivalence", "verify_against"]
