"""The graph that lasts through the passes is the one that each stage would give alone."""

import gc

import pytest

import hlo
from covan_jax.engine.check.checker import Checker
from covan_jax.engine.graph.graph import Graph
from covan_jax.engine.graph.nodes import Node
from covan_jax.engine.match.steps import step, superseded
from covan_jax.garbage import no_garbage_collection
from tests.engine import rebuilding
from tests.engine.stages import analysed, module, rows
from tests.replay.recording import NAMES, unpack


def advance(graph, parser, text):
    relation = step(graph, parser.parse(text), Checker())
    graph.commit(relation.change, superseded(relation))
    return relation.change


@pytest.mark.parametrize("name", NAMES)
def test_after_every_pass_it_equals_the_rebuilt_graph(tmp_path, name):
    texts = list(dict.fromkeys(s.read() for s in hlo.open_dump(unpack(name, tmp_path)).stages))
    parser = hlo.Parser()
    graph = Graph.of(parser.parse(texts[0]))
    for text in texts[1:]:
        advance(graph, parser, text)
        oracle = rebuilding.rebuilt(text)
        assert rebuilding.structure(graph) == rebuilding.structure(oracle)
        assert rebuilding.classes(graph) == rebuilding.classes(oracle)
    classes = rebuilding.classes(graph)
    assert all(any(equal <= cls for cls in classes) for equal in rebuilding.literally_equal(graph))


def _chain(first, length=300):
    steps = "".join(f"v{n + 1} = [4] sine(v{n});" for n in range(length))
    return module("x[4]", f"{first} v0 = [4] cosine(a); {steps} ROOT r = [4] tanh(v{length})")


def test_a_pass_costs_what_it_changed():
    parser = hlo.Parser()
    graph = Graph.of(parser.parse(_chain("a = [4] add(x, x);")))
    last = graph.outline.outputs[0]
    kept = last.cls
    doubled = "c = [] constant(2); b = [4] broadcast(c), dimensions={}; a = [4] multiply(x, b);"
    change = advance(graph, parser, _chain(doubled))
    names = [{n.instruction.name for n in nodes} for nodes in (change.born, change.died)]
    assert names == [{"a", "b", "c"}, {"a"}] and len(change.rewired) == 1
    assert graph.outline.outputs == [last] and last.cls is kept


def test_an_unchanged_line_is_no_evidence(tmp_path):
    rest = "b = [4] exponential(a); r = [4] tanh(b)"
    found = rows(analysed(tmp_path, "x[4]", "a = [4] sine(x);" + rest, "a = [4] cosine(x);" + rest))
    assert [(found[name]["evidence"], found[name]["same_value"]) for name in "abr"] == [
        ("inferred", [])
    ] * 3


def test_a_rewrite_that_makes_twins_joins_all_that_follows(tmp_path):
    rest = "b = [4] sine(a); c = [4] cosine(b); s = [4] sine(x); t = [4] cosine(s);"
    rest += "r = ([4], [4]) tuple(c, t)"
    twice = "n = [4] negate(x); a = [4] negate(n);"
    found = rows(analysed(tmp_path, "x[4]", twice + rest, "a = [4] copy(x);" + rest))
    assert found["c"]["same_value"] == found["t"]["same_value"] == ["c", "t"]
    assert (found["c"]["origins"], found["t"]["origins"]) == (["c"], ["t"])


def test_a_line_may_be_rewired_by_the_pass_that_leaves_it_dead(tmp_path):
    before = "a = [4] sine(x); d = [4] cosine(a); z = [4] subtract(d, d); r = [4] add(z, x)"
    after = "a = [4] tanh(x); d = [4] cosine(a); y = [4] add(x, x); r = [4] subtract(y, x)"
    assert rows(analysed(tmp_path, "x[4]", before, after))["r"]["same_value"] == ["r"]


def test_what_a_pass_removed_is_freed_without_the_collector():
    parser = hlo.Parser()
    graph = Graph.of(parser.parse(_chain("a = [4] add(x, x);")))

    def nodes():
        return sum(
            type(it) is Node and it.context is graph.unfolding.entry for it in gc.get_objects()
        )

    with no_garbage_collection():
        before = nodes()
        for name in "uw":
            advance(graph, parser, _chain("a = [4] add(x, x);").replace("v", name))
        assert nodes() == before
