"""From a dump to a record. Features use only the names that are listed here."""

from covan_jax.engine.dumps import Progress, follow

__all__ = ["Progress", "follow"]
