"""Scalars that are computed from the device's number, such as where its shard starts.

They are known by their value on each device, as a constant is by its elements. That also tells on
which mesh axes they depend: otherwise all that is sliced by one would seem to differ on all.
"""

from collections.abc import Hashable

import numpy as np

from covan_jax.engine.graph.actions import Action, Kind, number_type
from covan_jax.engine.graph.devices import varying
from covan_jax.engine.graph.exchanges import Array
from covan_jax.engine.graph.nodes import Class
from covan_jax.engine.graph.sampling import sample_on_devices
from covan_jax.engine.graph.views import View, written_out
from covan_jax.modes import Positions, inverse, locate
from hlo import semantics

_MOST_STEPS = 100
_LARGEST = 1 << 16


class Indices:
    def __init__(self) -> None:
        self._arrays: dict[Class, Array] = {}
        self._observed: dict[Hashable, tuple[Hashable, View]] = {}

    def observe(
        self, action: Action, operands: tuple[Class, ...], views: tuple[View, ...], devices: int
    ) -> tuple[Hashable, View] | None:
        """What tells a scalar from any other, and its view. None if it is no index."""
        if not all(0 < operand.literal < _MOST_STEPS for operand in operands):
            return None
        key = action, operands, views
        if key not in self._observed:
            try:
                values = self._sample(action, operands, views, np.arange(devices))
            except semantics.Unsupported:
                return None
            name = "index", number_type(action.shape.dtype), values.tobytes()
            self._observed[key] = name, written_out(action.shape.dims, varying(values), devices)
        return self._observed[key]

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
