"""Reads a dump stage by stage, and fills the record's tables."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import hlo
from covan_jax.engine.graph.alphabet import Actions
from covan_jax.engine.graph.graph import Graph
from covan_jax.engine.graph.quotient import Quotient
from covan_jax.engine.graph.unfolding import unfold
from covan_jax.engine.lineage.follower import Follower
from covan_jax.engine.lineage.lineage import NOTHING, union
from covan_jax.engine.lineage.listing import Listing
from covan_jax.engine.source import Source, read_source
from covan_jax.engine.tabulate.annotation import Annotator
from covan_jax.engine.tabulate.attribution import Attribution
from covan_jax.engine.tabulate.buffers import add_buffers
from covan_jax.engine.tabulate.equations import settle_fates, settle_kernels
from covan_jax.engine.tabulate.skeleton import list_collectives, skeleton
from covan_jax.errors import CovanError
from covan_jax.garbage import no_garbage_collection
from covan_jax.record.record import Record
from covan_jax.record.tables import Stage, Tables

Progress = Callable[[int, int, str], None]
"""Is told how many stages are done, how many there are, and the pass that comes next."""


def follow(
    folder: str | os.PathLike[str],
    module: str | int | None = None,
    progress: Progress | None = None,
) -> Record:
    """The provenance of the compilation that XLA dumped in a folder.

    `module` is a name or a number, and chooses among several compilations.
    """
    try:
        dump = hlo.open_dump(folder, module)
        if not dump.has_last:
            raise CovanError(
                f"the dump of {dump} is cut off: it has no after_optimizations file. "
                f"Its last stage is {dump.stages[-1].path.name}"
            )
        with no_garbage_collection():
            first, *later = dump.stages
            tables = _from_stages(dump, progress) if later else _from_metadata(first)
            add_buffers(tables, dump)
        tables.program.platform = tables.program.platform or dump.platform
    except hlo.HloError as error:
        raise CovanError(str(error)) from error
    return Record(tables)


@contextmanager
def _naming(stage: hlo.Stage) -> Iterator[None]:
    try:
        yield
    except hlo.HloError as error:
        raise CovanError(f"{stage.path}: {error}") from error
    except (LookupError, TypeError, ValueError) as error:  # the parser checks no types
        raise CovanError(
            f"{stage.path}: its instructions do not fit together ({error!r}). "
            "If XLA wrote it as it is, this is a fault in covan"
        ) from error


def _read(
    stage: hlo.Stage, parser: hlo.Parser, text: str, actions: Actions
) -> tuple[Graph, Source]:
    """The earliest stage that there is, and what its metadata or a capture says of the program."""
    module = parser.parse(text, str(stage.path))
    graph = unfold(module, actions, listed=True)  # first, since it enforces the limits
    return graph, read_source(stage.path.parent, module)


def _follow(dump: hlo.Dump, progress: Progress | None) -> tuple[Follower, Source, list[Stage], str]:
    """Through all the stages. Gives the text of the last too."""
    parser, actions, text = hlo.Parser(), Actions(), dump.stages[0].read()
    with _naming(dump.stages[0]):
        graph, source = _read(dump.stages[0], parser, text, actions)
        follower = Follower(graph, actions, source.equation_of)
    stages = [Stage("", "", True)]
    for number, stage in enumerate(dump.stages[1:], 1):
        if progress:
            progress(number, len(dump.stages), stage.pass_name)
        changed, last = text != (text := stage.read()), stage is dump.stages[-1]
        stages.append(Stage(stage.pass_name, stage.pipeline, changed))
        if changed or last:
            module = parser.parse(text, str(stage.path))
            if last:
                del parser
            with _naming(stage):
                follower.advance(unfold(module, actions, listed=last), number, stage.leap)
    return follower, source, stages, text


def _from_stages(dump: hlo.Dump, progress: Progress | None) -> Tables:
    follower, source, stages, text = _follow(dump, progress)
    passes, listing = [stage.pass_name for stage in stages], Listing(follower.stage.graph)
    instructions = skeleton(follower.stage, listing, text)
    attributed = Attribution(follower).run()
    Annotator(follower, listing, instructions, attributed, passes).run()
    follower.settle(passes, attributed)
    incidental = follower.fills, follower.silent
    settle_fates(source.equations, follower.origins, incidental, follower.merged_into())
    settle_kernels(source.equations, instructions)
    return Tables(
        program=source.program,
        basis="passes" if any(stage.pipeline for stage in stages) else "ends",
        frames=source.frames,
        equations=source.equations,
        origins=follower.origins,
        instructions=instructions,
        stages=stages,
        events=follower.events,
        collectives=list_collectives(listing, instructions, follower.lineages),
        first_text=source.scrub(dump.stages[0].read()),
        final_text=source.scrub(text),
    )


def _from_metadata(stage: hlo.Stage) -> Tables:
    """With the last stage alone there is nothing to observe, and every answer is inferred."""
    text, actions = stage.read(), Actions()
    with _naming(stage):
        graph, source = _read(stage, hlo.Parser(), text, actions)
        listing = Listing(graph)
        instructions = skeleton(Quotient(graph, actions), listing, text)
    for it in reversed(instructions):
        if it.id in source.equation_of:
            it.equations = union([it.equations, (source.equation_of[it.id],)])
        if it.parent is not None and (around := instructions[it.parent]).role == "fusion":
            around.equations = union([around.equations, it.equations])
    for equation in source.equations:
        equation.fate = equation.fate or "computed"
    settle_kernels(source.equations, instructions)
    return Tables(
        program=source.program,
        basis="metadata",
        frames=source.frames,
        equations=source.equations,
        origins=[],
        instructions=instructions,
        stages=[Stage("", "", True)],
        events=[],
        collectives=list_collectives(listing, instructions, [NOTHING] * len(graph)),
        first_text="",
        final_text=source.scrub(text),
    )
