"""The allocations in a dump's buffer assignment."""

import re

from hlo.dump import Dump, read_text

ALLOCATION_ROW = r"^allocation \d+: (?:0x\w+, )?size (\d{1,18})(.*):$"
"""A pattern for the line that opens an allocation: its bytes, and its description."""


def allocated_bytes(dump: Dump) -> int:
    """XLA's total for one device, without reading any stage.

    Args:
        dump: One compilation.

    Returns:
        The bytes of all its allocations; 0 if the dump has no buffer assignment.

    Example:
        >>> allocated_bytes(hlo.open_dump("dump")) == covan.memory(record).peak_bytes
        True
    """
    if dump.buffer_assignment is None:
        return 0
    rows = re.findall(ALLOCATION_ROW, read_text(dump.buffer_assignment), re.M)
    return sum(int(size) for size, _ in rows)
