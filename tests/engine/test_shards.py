"""Shards and their wholes: by hand on four devices, and in XLA's own partitionings."""

import gzip
import json
import re
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import covan_jax as covan
import hlo
from covan_jax.engine import follow
from covan_jax.modes import fit, locate
from tests.commands import ROOT
from tests.sharded_programs import PROGRAMS

NAMES = [program.__name__ for program in PROGRAMS]
QUICK = ["halo_stencil", "partly_manual", "unreduced_axes"]
ON_A_GPU = ["long_accumulation", "shifted_stages", "batched_cholesky"]
SUM = "sum { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }"
EVERYONE = "channel_id=1, replica_groups={{0,1,2,3}}, use_global_device_ids=true"


def partitioned(folder, whole, shard):
    """The record of a dump with these two entries, and its last stage by instruction."""
    for name, entry in ("before_optimizations", whole), ("cpu_after_optimizations", shard):
        text = f"HloModule jit_f, num_partitions=4\n{SUM}\nENTRY main {{\n{entry}\n}}\n"
        (folder / f"module_0001.jit_f.{name}.txt").write_text(text)
    answer = follow(folder).to_dict()
    return answer, {row["id"]: row for row in answer["instructions"]}


PRODUCT = """
  x = f32[6,8] parameter(0), sharding={devices=[1,4]<=[4]}
  w = f32[8,5] parameter(1), sharding={devices=[4,1]<=[4]}
  product = f32[6,5] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT y = f32[6,5] tanh(product)"""
SPLIT_PRODUCT = f"""
  x = f32[6,2] parameter(0), sharding={{devices=[1,4]<=[4]}}
  w = f32[2,5] parameter(1), sharding={{devices=[4,1]<=[4]}}
  part = f32[6,5] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
  total = f32[6,5] all-reduce(part), {EVERYONE}, to_apply=sum
  ROOT y = f32[6,5] tanh(total)"""


def test_a_split_product_is_a_partial_sum(tmp_path):
    answer, rows = partitioned(tmp_path, PRODUCT, SPLIT_PRODUCT)
    assert rows["part"]["origins"] == ["product"] and rows["part"]["evidence"] == "bisimilar"
    assert rows["part"]["same_value"] == [] and rows["total"]["same_value"] == ["product"]
    assert answer["shards"][rows["part"]["shards"]["product"]]["summed"] == [[0, 1, 2, 3]]
    assert answer["shards"][rows["x"]["shards"]["x"]] == {
        "dims": [6, 2],
        "starts": [[0, 0], [0, 2], [0, 4], [0, 6]],
        "summed": [],
    }


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("tanh(total)", "tanh(part)"),
        ("{{0,1,2,3}}", "{{0,1},{2,3}}"),
        ("w = f32[2,5] parameter(1), sharding={devices=[4,1]<=[4]}",
         "w = f32[2,5] parameter(1), sharding={devices=[4,1]0,2,1,3}"),
    ],
    ids=["no all-reduce", "other groups", "other blocks"],
)  # fmt: skip
def test_a_sum_that_is_not_the_whole_is_not_passed(tmp_path, right, wrong):
    _, rows = partitioned(tmp_path, PRODUCT, SPLIT_PRODUCT.replace(right, wrong))
    assert rows["y"]["same_value"] == [] and "other values" in rows["y"]["reason"]


SHIFT = """
  x = f32[8] parameter(0), sharding={devices=[4]<=[4]}
  rest = f32[7] slice(x), slice={[1:8]}
  grown = f32[7] exponential(rest)
  zero = f32[] constant(0)
  ROOT y = f32[] reduce(grown, zero), dimensions={0}, to_apply=sum"""
SPLIT_SHIFT = f"""
  x = f32[2] parameter(0), sharding={{devices=[4]<=[4]}}
  own = f32[1] slice(x), slice={{[1:2]}}
  edge = f32[1] slice(x), slice={{[0:1]}}
  halo = f32[1] collective-permute(edge), channel_id=2, source_target_pairs={{{{1,0}},{{2,1}},{{3,2}}}}
  rest = f32[2] concatenate(own, halo), dimensions={{0}}
  grown = f32[2] exponential(rest)
  device = u32[] partition-id()
  sizes = s32[4] constant({{2, 2, 2, 1}})
  size = s32[1] dynamic-slice(sizes, device), dynamic_slice_sizes={{1}}
  scalar = s32[] reshape(size)
  limit = s32[2] broadcast(scalar), dimensions={{}}
  place = s32[2] iota(), iota_dimension=0
  inside = pred[2] compare(place, limit), direction=LT
  zero = f32[] constant(0)
  zeros = f32[2] broadcast(zero), dimensions={{}}
  masked = f32[2] select(inside, grown, zeros)
  part = f32[] reduce(masked, zero), dimensions={{0}}, to_apply=sum
  ROOT y = f32[] all-reduce(part), {EVERYONE}, to_apply=sum"""


def test_an_uneven_shard_with_a_halo_has_padding(tmp_path):
    answer, rows = partitioned(tmp_path, SHIFT, SPLIT_SHIFT)
    assert {row["evidence"] for row in rows.values()} <= {"bisimilar", "checked"}
    assert rows["grown"]["origins"] == rows["grown"]["same_value"] == ["grown"]
    assert answer["shards"][rows["grown"]["shards"]["grown"]]["starts"] == [[0], [2], [4], [6]]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("{2, 2, 2, 1}", "{2, 2, 2, 2}"), ("{2,1},{3,2}", "{2,1}"), ("[0:1]", "[1:2]")],
    ids=["padding is summed", "a neighbour is left out", "other halo"],
)
def test_a_wrong_halo_or_mask_is_not_passed(tmp_path, right, wrong):
    _, rows = partitioned(tmp_path, SHIFT, SPLIT_SHIFT.replace(right, wrong))
    assert rows["y"]["same_value"] == [] and "other values" in rows["y"]["reason"]


def test_a_table_is_fitted_only_by_the_map_that_gives_it():
    rng = np.random.default_rng(0)
    for _ in range(200):
        modes = tuple(zip(rng.choice([2, 3, 4], 3).tolist(), rng.integers(9, size=3).tolist()))
        table = locate(modes, np.arange(np.prod([size for size, _ in modes])))
        assert locate(fit(table), np.arange(len(table))).tolist() == table.tolist()
        table[-1] += 1
        assert fit(table) is None


def judged(mode, names):
    command = [sys.executable, "-m", "tests.engine.on_shards", mode, *map(str, names)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("cpu", QUICK),
        pytest.param("cpu", [name for name in NAMES if name not in QUICK], marks=pytest.mark.slow),
        pytest.param("gspmd", ["ring_product", "partly_manual"], marks=pytest.mark.slow),
        pytest.param("h100", [*NAMES, *ON_A_GPU], marks=pytest.mark.slow),
    ],
)
def test_a_sharded_program_is_exact_also_without_names_or_passes(mode, names):
    if mode == "h100" and not find_spec("jax_cuda12_plugin"):
        pytest.skip("needs the gpu extra")
    found = judged(mode, names)
    assert [each["name"] for each in found] == names
    for each in found:
        assert each["judged"] and each["shards"] and each["false"] == [], each
        assert each["inferred"] == each["inferred_when_blind"] == [], each
        assert each["inferred_from_ends"] == [], each


@pytest.mark.slow
def test_a_random_sharded_program_is_inferred_only_where_xla_changed_its_values():
    for each in judged("cpu", range(30)):
        assert bool(each["inferred"]) == each["miscompiled"], each
        assert each["false"] == [], each


MAXTEXT = "corpus/gpu/h100_maxtext"


def lines_beside_metadata(record, folder):
    """For each kernel that has metadata: the lines that it gives, and covan's."""
    module, tables = hlo.parse(hlo.open_dump(folder).stages[-1].read()), record.tables
    by_name, own = hlo.instructions_by_name(module), {}
    for it in tables.instructions:
        for frame in module.source(by_name[it.id.split("/")[-1]]).frames[:1]:
            own.setdefault(it.kernel, set()).add((frame.file.split("/")[-1], frame.line))
    for kernel in own.keys() & record.kernels:
        numbers = {tables.equations[n].frame for n in tables.instructions[kernel].equations}
        frames = (tables.frames[number] for number in numbers - {None})
        yield own[kernel], {(frame.file.split("/")[-1], frame.line) for frame in frames}


@pytest.mark.slow
def test_the_two_ends_of_maxtext_give_its_lines_and_a_fault_of_xla(shared):
    """The pipeliner of that XLA fetched the next layer's weights: openxla/xla pull 19363."""
    record = covan.analyze(shared / MAXTEXT)
    pairs = list(lines_beside_metadata(record, shared / MAXTEXT))
    assert np.mean([bool(own & given) for own, given in pairs]) >= 0.95
    assert np.mean([len(given - own) for own, given in pairs]) <= 1
    causes = [reason.cause for reason in record.tables.reasons]
    assert causes and all("other values, first at dynamic-slice" in cause for cause in causes)


@pytest.mark.slow
def test_maxtext_with_that_fault_mended_is_exact(shared, tmp_path):
    for path in (shared / MAXTEXT).iterdir():
        text = gzip.decompress(path.read_bytes()).decode()
        counters = r"(%constant_(?:1134_\d+|1152_0) = s32\[\] constant\()(\d)"
        mended = re.sub(counters, lambda found: f"{found[1]}{int(found[2]) - 1}", text)
        (tmp_path / path.stem).write_text(mended)
    assert covan.analyze(tmp_path).tables.reasons == []
