"""Scalars that are computed from the device's number, such as where its shard starts.

They are evaluated, to find the mesh axes on which they depend. Otherwise every tensor that is
sliced by one would seem to differ on all devices.
"""

import numpy as np

from covan_jax.engine.graph.actions import Action, Kind
from covan_jax.engine.graph.devices import Mask, varying
from covan_jax.engine.graph.exchanges import Array
from covan_jax.engine.graph.nodes import Class
from covan_jax.engine.graph.sampling import sample_on_devices
from covan_jax.engine.graph.views import View
from covan_jax.modes import Positions, inverse, locate
from hlo import semantics

_MOST_STEPS = 100
_LARGEST = 1 << 16


class Indices:
    def __init__(self) -> None:
        self._arrays: dict[Class, Array] = {}

    def mask(
        self, action: Action, operands: tuple[Class, ...], views: tuple[View, ...], devices: int
    ) -> Mask | None:
        """The digits that a scalar depends on. None if it is not such a one."""
        if not all(0 < operand.literal < _MOST_STEPS for operand in operands):
            return None
        try:
            return varying(self._sample(action, operands, views, np.arange(devices)))
        except semantics.Unsupported:
            return None

    def _sample(
        self, action: Action, operands: tuple[Class, ...], views: tuple[View, ...], at: Positions
    ) -> Array:
        def read(k: int, positions: Positions) -> Array:
            return self.array(operands[k])[locate(views[k].modes, positions % views[k].size)]

        if action.kind is Kind.ARRANGE:
            return read(0, at)
        if action.bound is None or not action.shape.size:
            raise semantics.Unsupported("it is no index")
        return sample_on_devices(action, at, read)

    def array(self, cls: Class) -> Array:
        """Of a small literal."""
        if cls not in self._arrays:
            if max([cls.size, *(view.size for view in cls.views)]) > _LARGEST:
                raise semantics.Unsupported("it is too large for an index")
            at = locate(inverse(cls.view.modes), np.arange(cls.size))
            self._arrays[cls] = self._sample(cls.action, cls.operands, cls.views, at)
        return self._arrays[cls]
