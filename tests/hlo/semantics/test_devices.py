"""Evaluation on several devices: by hand for each form, and against XLA for whole programs."""

import subprocess
import sys
from importlib.util import find_spec

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import hlo
from hlo import semantics
from hlo.semantics import Bound, Rounding, Unsupported
from tests.commands import ROOT
from tests.hlo.semantics.oracle import agrees_with_jax
from tests.sharded_programs import PROGRAMS

ADD = "add { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }"
PAIRS = "channel_id=1, replica_groups={{2,0},{1,3}}"
SUM = f"{PAIRS}, use_global_device_ids=true, to_apply=add"
GATHER = f"{PAIRS}, use_global_device_ids=true, dimensions={{0}}"
SHIFT = "channel_id=1, source_target_pairs={{0,1},{1,2}}"
ROUTE = "channel_id=1, frontend_attributes={_xla_send_recv_source_target_pairs={{0,1},{1,2}}}"
CALLEES = f"""{ADD}
summed {{ p = f32[2] parameter(0) ROOT s = f32[2] all-reduce(p), {SUM} }}
negated {{ p = f32[2] parameter(0) ROOT n = f32[2] negate(p) }}"""
X = [np.array([10.0 * device, 10 * device + 1]) for device in range(4)]
SUMS = [[20, 22], [40, 42], [20, 22], [40, 42]]
GATHERED = [[20, 21, 0, 1], [10, 11, 30, 31]] * 2
SHIFTED = [[0, 0], [0, 1], [10, 11], [0, 0]]


def module_of(lines, callees=CALLEES):
    body = lines.replace("; ", "\n")
    return hlo.parse(
        f"HloModule m, num_partitions=4\n{callees}\nENTRY e {{\nx = f32[2] parameter(0)\n{body}\n}}"
    )


def run(lines, callees=CALLEES, **options):
    results = semantics.run_on_devices(module_of(lines, callees), [[x] for x in X], **options)
    return np.array(results).tolist()


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("y = u32[] partition-id()", [0, 1, 2, 3]),
        ("y = u32[] replica-id()", [0] * 4),
        (f"y = f32[2] all-reduce(x), {SUM}", SUMS),
        (f"y = (f32[2], f32[2]) all-reduce(x, x), {SUM}", [[x, x] for x in SUMS]),
        (f"s = f32[2] all-reduce-start(x), {SUM}; y = f32[2] all-reduce-done(s)", SUMS),
        ("y = f32[2] fusion(x), kind=kCustom, calls=summed", SUMS),
        ("s = ((f32[2]), f32[2]) async-start(x), calls=summed; y = f32[2] async-done(s)", SUMS),
        (f"y = f32[4] all-gather(x), {GATHER}", GATHERED),
        (
            f"s = (f32[2], f32[4]) all-gather-start(x), {GATHER}; y = f32[4] all-gather-done(s)",
            GATHERED,
        ),
        (f"y = f32[1] reduce-scatter(x), dimensions={{0}}, {SUM}", [[22], [40], [20], [42]]),
        (
            f"y = f32[2] all-to-all(x), dimensions={{0}}, {PAIRS}",
            [[21, 1], [10, 30], [20, 0], [11, 31]],
        ),
        (
            f"n = f32[2] negate(x); t = (f32[2], f32[2]) all-to-all(x, n), {PAIRS}; "
            "y = f32[2] get-tuple-element(t), index=0",
            [[-20, -21], [10, 11], [20, 21], [-10, -11]],
        ),
        (
            "y = f32[2] collective-broadcast(x), channel_id=1, replica_groups={{2,0}}",
            [[20, 21], [0, 0], [20, 21], [0, 0]],
        ),
        (f"y = f32[2] collective-permute(x), {SHIFT}", SHIFTED),
        (
            f"s = (f32[2], f32[2], u32[], u32[]) collective-permute-start(x), {SHIFT}; "
            "y = f32[2] collective-permute-done(s)",
            SHIFTED,
        ),
        (
            "i = s32[] constant(1); j = s32[] constant(0); a = (s32[]) tuple(i); "
            f"b = (s32[]) tuple(j); y = f32[2] collective-permute(x, x, a, b), {SHIFT}, "
            "slice_sizes={{1}}",
            [[0, 1], [1, 11], [11, 21], [30, 31]],
        ),
        (
            f"t = token[] after-all(); r = (f32[2], u32[], token[]) recv(t), {ROUTE}; "
            f"s = (f32[2], u32[], token[]) send(x, t), {ROUTE}; "
            "d = (f32[2], token[]) recv-done(r), channel_id=1; "
            "u = token[] send-done(s), channel_id=1; y = f32[2] get-tuple-element(d), index=0",
            SHIFTED,
        ),
    ],
)
def test_each_form_of_collective(lines, expected):
    assert run(lines) == expected


def test_ragged_all_to_all():
    lines = (
        "x = f32[3] parameter(0)", "out = f32[4] constant({-1, -1, -1, -1})",
        *(f"t{k} = s32[2] parameter({k + 1})" for k in range(4)),
        "y = f32[4] ragged-all-to-all(x, out, t0, t1, t2, t3), channel_id=1",
    )  # fmt: skip
    module = hlo.parse("\n".join(["HloModule m, num_partitions=2", "e {", *lines, "}"]))
    first = [1, 2, 2], [0, 1], [1, 2], [0, 0], [1, 1]
    second = [3, 4, 0], [0, 1], [1, 1], [1, 2], [2, 1]
    results = semantics.run_on_devices(module, [first, second])
    assert np.array(results).tolist() == [[1, 3, -1, -1], [2, 2, 4, -1]]


def branching(opcode):
    return (
        f"p = u32[] partition-id(); two = u32[] constant(2); k = u32[] {opcode}(p, two); "
        "b = s32[] convert(k); "
        "y = f32[2] conditional(b, x, x), branch_computations={summed, negated}"
    )


def test_devices_may_take_different_branches():
    assert run(branching("remainder")) == [[20, 22], [-10, -11], [20, 22], [-30, -31]]
    with pytest.raises(Unsupported, match="waits for device 2"):
        run(branching("divide"))


def test_groups_may_leave_a_loop_at_different_times():
    small = """small { p = f32[2] parameter(0) a = f32[1] slice(p), slice={[0:1]}
      b = f32[] reshape(a) c = f32[] constant(35) ROOT d = pred[] compare(b, c), direction=LT }"""
    lines = "y = f32[2] while(x), condition=small, body=summed"
    assert run(lines, f"{CALLEES}\n{small}") == [[40, 44], [40, 42]] * 2


def test_groups_must_fit_the_devices():
    with pytest.raises(Unsupported, match="do not fit 4 partitions"):
        run("y = f32[2] collective-permute(x), channel_id=1, source_target_pairs={{0,4}}")


def test_the_watch_sees_every_device_inside_calls():
    seen = {}

    def watch(device, name, instruction, operands, value):
        seen[name, device] = value.tolist()

    run("s = f32[2] call(x), to_apply=summed; y = f32[2] call(s), to_apply=negated", watch=watch)
    assert [seen["s/s", device] for device in range(4)] == SUMS
    assert [seen["y/n", device] for device in range(4)] == np.negative(SUMS).tolist()


def test_one_collective_alone_stays_replicated_under_noise():
    module = module_of(f"y = f32[2] all-reduce(x), {SUM}")
    bound = Bound(module.entry.root, [module.entry.root.shape], module, Rounding(0, False))
    sums = np.array(semantics.compute_on_devices(bound, [[x] for x in X]))
    assert sums[:2].tolist() == sums[2:].tolist() != SUMS[:2]
    np.testing.assert_allclose(sums, SUMS, 1e-6)


@pytest.mark.parametrize(
    "text",
    [
        "{replicated}",
        "{maximal device=3}",
        "{devices=[4,2]<=[2,4]T(1,0)}",
        "{devices=[1,2,2,2]<=[8] last_tile_dims={unreduced, replicated}}",
    ],
)
def test_shards_assemble_to_their_whole(text):
    whole, sharding = np.arange(15.0).reshape(5, 3), hlo.sharding(text)
    shards = semantics.split(whole, sharding, 8, padding=np.nan)
    assert {x.shape for x in shards} == {sharding.shard_dims(whole.shape)}
    assert np.isnan(shards).any() == ("devices" in text)
    assert semantics.assemble(shards, sharding, whole.shape).tolist() == whole.tolist()


def test_a_shard_map_on_one_device():
    mesh = Mesh(np.array(jax.devices()[:1]), ("x",))

    def body(x):
        return jax.lax.psum(x, "x") + jax.lax.axis_index("x")

    mapped = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    agrees_with_jax(mapped, np.arange(4, dtype="float32"))


def agrees(mode, names):
    command = [sys.executable, "-m", "tests.hlo.semantics.on_devices", mode, *map(str, names)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert done.stdout.split() == list(map(str, names))


QUICK = ["pipeline", "partly_manual", "routed_experts", "uneven_shards"]
NAMES = [program.__name__ for program in PROGRAMS]


def test_against_xla():
    agrees("cpu", [*QUICK, *range(6)])


@pytest.mark.slow
def test_against_xla_at_length():
    agrees("cpu", [*(name for name in NAMES if name not in QUICK), *range(6, 30)])


@pytest.mark.slow
def test_against_xla_with_gspmd():
    agrees("gspmd", [*QUICK, *range(6)])


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("jax_cuda12_plugin"), reason="needs the gpu extra")
def test_the_last_stage_for_an_h100_gives_what_the_first_gives():
    agrees("h100", NAMES)
