"""How two programs differ before XLA optimises them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from covan_jax.findings import Finding, Involved, Place
from covan_jax.regression.identity import Terms
from covan_jax.regression.result import Level
from covan_jax.regression.sides import Pair, Side
from covan_jax.terminal import listed
from hlo import opcodes

_JAXPR_NAMES = re.compile(r"name=\S+|\blet \w+ =|jaxpr=\w+|#.*|\s+")
_STABLEHLO_NAMES = re.compile(r'@[\w.<>"]+|jax\.(?:result|arg)_info = "[^"]*"')


def first_difference(pair: Pair) -> Level | None:
    """None if XLA is given one program twice, or if what it was given is not known."""
    old, new = pair.old, pair.new
    if old.first is None or new.first is None:
        return None
    terms = Terms(optimised=False)
    if terms.identify(old.first).program == terms.identify(new.first).program:
        return None
    before, after = old.tables.program, new.tables.program
    if not (before.jaxpr and after.jaxpr):
        return "hlo"
    # Releases print one jaxpr differently, so across them only the equations can be compared.
    one_printer = before.versions.get("jax") == after.versions.get("jax")
    texts = {_JAXPR_NAMES.sub("", it.jaxpr) for it in (before, after)}
    if _equations(old) != _equations(new) or (
        len(texts) == 2 and (one_printer or pair.relation.other_values)
    ):
        return "jaxpr"
    texts = {_STABLEHLO_NAMES.sub("", it.stablehlo) for it in (before, after)}
    return "stablehlo" if len(texts) == 2 else "hlo"


def _equations(side: Side) -> Counter[tuple[str, tuple[str, ...]]]:
    return Counter(
        (it.primitive, it.results)
        for number, it in enumerate(side.tables.equations)
        if it.decided_by != "jax-dce" and number not in side.record.containers
    )


def compare_programs(pair: Pair) -> Iterator[Finding]:
    """The lines that ask for other work, or for other values."""
    old, new = pair.old, pair.new
    removed, added = (_unpaired(pair, it, used) for it, used in zip((old, new), pair.relation.used))
    altered = _by_place(new, pair.relation.other_values)
    retyped = _retyped(pair)
    for place in removed.keys() | added.keys() | altered.keys() | retyped.keys():
        was, now = _names(old, removed[place]), _names(new, added[place])
        parts = [
            _other_values(pair, altered[place]),
            f"now has {listed(list(now - was))}" * bool(now - was),
            f"no longer has {listed(list(was - now))}" * bool(was - now),
            listed(list(dict.fromkeys(retyped[place].values())), 2),
        ]
        news = [*added[place], *altered[place], *retyped[place]]
        yield Finding(
            "program",
            "change",
            "; ".join(filter(None, parts)) or f"has another {listed(list(now))}",
            place,
            weight=len(removed[place]) + len(news) + len(new.site_of) * bool(altered[place]),
            old=Involved(equations=tuple(old.equations(removed[place]))),
            new=Involved(equations=tuple(new.equations(news))),
        )


def _other_values(pair: Pair, origins: list[int]) -> str:
    changes = dict.fromkeys(it for origin in origins for it in pair.relation.other_values[origin])
    where = f"gives other values at {listed(list(_names(pair.new, origins)))}"
    return where * bool(origins) + f": {listed(list(changes), 2)}" * bool(changes)


def _names(side: Side, origins: list[int]) -> Counter[str]:
    return Counter(side.tables.origins[origin].opcode for origin in sorted(origins))


def _by_place(side: Side, origins: Iterable[int]) -> dict[Place | None, list[int]]:
    found = defaultdict(list)
    for origin in origins:
        found[side.place(side.equations([origin]))].append(origin)
    return found


def _unpaired(pair: Pair, side: Side, used: set[int]) -> dict[Place | None, list[int]]:
    alone = (origin for origin in used if side.site_of[origin] not in pair.shared)
    return _by_place(
        side, {it for it in alone if side.tables.origins[it].opcode not in opcodes.INCIDENTAL}
    )


def _retyped(pair: Pair) -> dict[Place | None, dict[int, str]]:
    """Partners with another opcode or type."""
    found: dict[Place | None, dict[int, str]] = defaultdict(dict)
    for origin, partners in pair.relation.partners.items():
        was, now = pair.old.tables.origins[partners[0]], pair.new.tables.origins[origin]
        forms = [f"{it.opcode} {it.shape.partition('{')[0]}" for it in (was, now)]
        if (
            forms[0] != forms[1]
            and now.opcode not in opcodes.INCIDENTAL
            and now.equation is not None
        ):
            found[pair.new.places[now.equation]][origin] = f"{forms[1]} in place of {forms[0]}"
    return found
