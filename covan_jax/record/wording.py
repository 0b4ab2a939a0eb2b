"""A transfer in words, for `why`, the tables and the JSON alike."""

from collections.abc import Callable, Sequence

from covan_jax.record.collectives import Transfer
from covan_jax.record.tables import Equation
from hlo import opcodes

Naming = Callable[[int], tuple[Equation, object]]
"""Gives an equation by its number, with its line if it has one."""

_VERBS = {
    "all-gather": "gathers",
    "all-reduce": "reduces",
    "all-to-all": "exchanges",
    "collective-broadcast": "broadcasts",
    "collective-permute": "permutes",
    "ragged-all-to-all": "exchanges",
    "recv": "receives",
    "reduce-scatter": "reduces and scatters",
    "send": "sends",
}
_NOUNS = {
    "conv_general_dilated": "convolution",
    "dot_general": "dot",
    "psum_invariant": "psum",
    "sharding_constraint": "constraint",
}
_DIRECTIONS = {"forward": "", "backward": "backward ", "recompute": "recomputed "}
_MOST_NAMED = 2


def sentence(transfer: Transfer, naming: Naming) -> str:
    """Such as "gathers `w` over `data`, P('data',None) to P(), for the dot at model.py:52"."""
    clauses = [f"{_VERBS[transfer.opcode]} {_tensor(transfer, naming)}"]
    if transfer.axes:
        clauses[0] += " over " + " and ".join(f"`{axis}`" for axis in transfer.axes)
    if change := shardings(transfer):
        clauses.append(change)
    if not transfer.added:
        if transfer.tensor:
            clauses.append(f"as written in {_places(transfer.tensor, naming)}")
        return ", ".join(clauses)
    if not transfer.readers:
        clauses.append("for an output of the program")
    elif transfer.readers != transfer.tensor:
        clauses.append(f"for {_places(transfer.readers, naming)}")
    if further := [number for number in transfer.constraints if number not in transfer.readers]:
        clauses.append(f"because of {_places(further, naming)}")
    return ", ".join(clauses)


def shardings(transfer: Transfer) -> str:
    """How the tensor is split before and after, as far as that was observed."""
    before, after = transfer.before, transfer.after
    if before and after and before != after:
        summands = before == "P()" and transfer.opcode in opcodes.SUMMING_COLLECTIVES
        return f"into {after}" if summands else f"{before} to {after}"
    return f"split as {before}" if before and before != "P()" else ""


def _tensor(transfer: Transfer, naming: Naming) -> str:
    if transfer.argument:
        whole = f"`{transfer.argument}`"
    elif not transfer.added or not transfer.tensor:
        return transfer.type
    elif transfer.readers == transfer.tensor and transfer.opcode in opcodes.SUMMING_COLLECTIVES:
        return f"partial results of {_places(transfer.tensor, naming)}"
    elif transfer.readers == transfer.tensor and not transfer.after:
        return f"intermediate results of {_places(transfer.tensor, naming)}"
    else:
        whole = f"the result of {_places(transfer.tensor, naming)}"
    return f"a slice of {whole}" if transfer.sliced else whole


def _places(equations: Sequence[int], naming: Naming) -> str:
    """An operation that is named already is not named again for its gradient."""
    phrases: dict[tuple[str, object], str] = {}
    for equation, line in map(naming, equations):
        noun = _NOUNS.get(equation.primitive, equation.primitive)
        place = f" at {line}" if line else ""
        phrases.setdefault((noun, line), f"the {_DIRECTIONS[equation.direction]}{noun}{place}")
    places = list(phrases.values())
    if len(places) > _MOST_NAMED:
        return f"{', '.join(places[:_MOST_NAMED])} and {len(places) - _MOST_NAMED} more"
    return " and ".join(places)
