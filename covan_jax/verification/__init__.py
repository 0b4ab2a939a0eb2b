"""Finds the first place where a compilation changed a program's numbers."""

from covan_jax.findings import Finding
from covan_jax.verification.against import Equivalence, verify_against
from covan_jax.verification.checks import verify
from covan_jax.verification.verdict import Verification

__all__ = ["Equivalence", "Finding", "Verification", "verify", "verify_against"]
