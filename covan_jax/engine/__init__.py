"""From a dump to a record. Features use only the names that are listed here."""

from covan_jax.engine.alignment import Alignment, align
from covan_jax.engine.dumps import Progress, follow

__all__ = ["Alignment", "Progress", "align", "follow"]
