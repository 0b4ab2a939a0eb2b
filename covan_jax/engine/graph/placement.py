"""Where a program meets its devices: its arguments, and the ends of each `shard_map`."""

from covan_jax.engine.graph.tilings import Tile, Tiling, Untile
from hlo import Instruction, Module, Shape


class Placement:
    """Before the partitioner a module speaks of whole tensors, and after it of one device's."""

    def __init__(self) -> None:
        self.devices = 1
        self.partitioned = False

    def advance(self, module: Module) -> bool:
        """Whether this is the stage at which the partitioner has run."""
        return False

    def tiling(self, number: int, leaf: int, shape: Shape) -> Tiling | None:
        return None

    def crossings(self, line: Instruction, given: list[Instruction]) -> list[Tile | Untile]:
        return []
