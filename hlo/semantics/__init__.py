"""What each HLO opcode computes, in NumPy.

Arrays are in logical index order. Floats are held as float64 and complex numbers as complex128,
whatever their HLO type; integers have their own type and XLA's exact semantics.
"""

from hlo.semantics.elementwise import ELEMENTWISE
from hlo.semantics.interpreter import Bound, combiner
from hlo.semantics.library import library_body
from hlo.semantics.modules import compute_on_devices, run, run_on_devices
from hlo.semantics.rounding import Rounding
from hlo.semantics.shards import assemble, split
from hlo.semantics.values import (
    WIDE_FLOATS,
    Unsupported,
    Value,
    constant,
    convert,
    epsilon,
    limits,
    working_dtype,
)

__all__ = [
    "ELEMENTWISE",
    "WIDE_FLOATS",
    "Bound",
    "Rounding",
    "Unsupported",
    "Value",
    "assemble",
    "combiner",
    "compute_on_devices",
    "constant",
    "convert",
    "epsilon",
    "library_body",
    "limits",
    "run",
    "run_on_devices",
    "split",
    "working_dtype",
]
