import pytest

import hlo

ROWS = [[0, 0], [0, 0], [1, 0], [1, 0]]


@pytest.mark.parametrize(
    ("text", "positions"),
    [
        ("{replicated}", [[0, 0]] * 4),
        ("{maximal device=2}", [[0, 0]] * 4),
        ("{maximal_mesh[device_id=2]}", [[0, 0]] * 4),
        ("{unknown shard_as 3}", [[0, 0]] * 4),
        ("{mesh[], replicated}", [[0, 0]] * 4),
        ("{mesh['x'=4], []}", [[0, 0]] * 4),
        ("{devices=[4,1]3,0,1,2}", [[1, 0], [2, 0], [3, 0], [0, 0]]),
        ("{mesh['x'=4], device_ids=(3,0,1,2), [{'x'}, {}]}", [[1, 0], [2, 0], [3, 0], [0, 0]]),
        ("{mesh['x'=4], device_ids=([2,2]T(1,0)), [{'x'}, {}]}", [[0, 0], [2, 0], [1, 0], [3, 0]]),
        ("{mesh['x'=2,'y'=2], [{'y', 'x'}, {?}]}", [[0, 0], [2, 0], [1, 0], [3, 0]]),
        ('{devices=[2,1,2]<=[4] last_tile_dim_replicate metadata={op_name="{manual}"}}', ROWS),
        ("{devices=[2,1,2]<=[4] last_tile_dims={manual}}", ROWS),
        ("{mesh['x'=4], [{'x':(1)2, ?}, {}], replicated={'x':(2)2}}", ROWS),
    ],
)
def test_the_tile_of_each_device(text, positions):
    assert hlo.sharding(text).positions(2, 4).tolist() == positions


@pytest.mark.parametrize(
    ("text", "manual", "unreduced"),
    [
        ("{manual}", [0, 1, 2, 3], [0] * 4),
        ("{mesh['x'=4], unreduced}", [0] * 4, [0, 1, 2, 3]),
        ("{devices=[1,2,2]<=[4] last_tile_dims={unreduced, manual}}", [0, 1, 0, 1], [0, 0, 1, 1]),
        ("{mesh['x'=2,'y'=2], [{}], unreduced={'x'}, manual={'y'}}", [0, 1, 0, 1], [0, 0, 1, 1]),
    ],
)
def test_subgroups(text, manual, unreduced):
    sharding = hlo.sharding(text)
    assert (sharding.manual(4).tolist(), sharding.unreduced(4).tolist()) == (manual, unreduced)


def test_a_tuple_has_a_sharding_for_each_leaf():
    tiled, whole = hlo.sharding("{{devices=[4]<=[4]}, /*index=1*/{replicated}}").elements
    assert (tiled.shard_dims([9]), whole.shard_dims([9])) == ((3,), (9,))


@pytest.mark.parametrize(
    "text",
    ["", "{tiled}", "{devices=[3]<=[4]}", "{mesh['x'=4], [{'y'}]}", "{mesh['x'=4], [{'x','x'}]}"],
)
def test_a_malformed_sharding_is_refused(text):
    with pytest.raises(hlo.HloError, match="expected a sharding"):
        hlo.sharding(text)


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("mesh['x'=2,'y'=2] {'y','x'}", ((0, 2, 1, 3),)),
        ("mesh['x'=4] {'x':(1)2}", ((0, 2), (1, 3))),
        ("mesh['x'=2,'y'=2], device_ids=(3,0,1,2) {'y'}", ((3, 0), (1, 2))),
        ("mesh['x'=2,'y'=2], device_ids=([2,2]T(1,0)) {'y'}", ((0, 2), (1, 3))),
    ],
)
def test_groups_along_the_axes_of_a_mesh(text, groups):
    assert hlo.replica_groups(text) == groups


@pytest.mark.parametrize(
    ("call", "groups"),
    [
        ("all-reduce(x), replica_groups={}", ((0, 2), (1, 3))),
        ("all-reduce(x), channel_id=1, replica_groups={{0},{1}}", ((0, 1), (2, 3))),
        ("all-to-all(x), channel_id=1, replica_groups={{1,0}}", ((1, 0), (3, 2))),
        ("all-gather(x), channel_id=1, use_global_device_ids=true", ((0, 1, 2, 3),)),
        ("collective-permute(x), channel_id=1, source_target_pairs={{0,1}}", ((0, 1), (2, 3))),
        ("collective-permute(x), channel_id=1, source_target_pairs={}", ()),
    ],
)
def test_the_devices_of_two_replicas_of_two_partitions(call, groups):
    root = hlo.parse(f"e {{ x = f32[] parameter(0) ROOT y = f32[] {call} }}").entry.root
    assert hlo.device_groups(root, 2, 2) == groups
