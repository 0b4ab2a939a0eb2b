"""Sites from what a TPU's events say of themselves, for a trace without HLO."""

import re

from covan_jax.capture.files import is_machinery, is_users, project_root
from covan_jax.profiling.timing.splitting import Share
from covan_jax.profiling.traces.events import TracedOp
from covan_jax.record.op_names import direction, parse_op_name
from covan_jax.record.paths import Paths
from covan_jax.record.record import Site
from covan_jax.record.tables import Frame

_POSITION = re.compile(r"^(.+?):(\d{1,9})(?::-?\d+)?$", re.M)
_COPY = re.compile(r"copy(?:-start|-done)?(?:\.\d+)?")


class Labels:
    def __init__(self) -> None:
        self._paths = Paths(project_root(None))

    def share(self, operation: TracedOp) -> Share:
        """All of a fusion's time goes to its root, the only instruction that the event names."""
        positions = [
            position
            for position in _POSITION.findall(operation.stack)
            if not is_machinery(position[0])
        ]
        stack = tuple(
            Frame(self._paths.name(file), int(line), "", is_users(file), None)
            for file, line in positions
        )
        name = parse_op_name(operation.op_name.rpartition(":")[0] or operation.op_name)
        site = Site(stack, name.primitive, name.scope, direction(name.scope), None, "")
        return Share(site if stack else None, 1.0, bool(_COPY.fullmatch(operation.name)), False)
