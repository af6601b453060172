import os
import re
import shutil

import pytest

from ckptctl.containers import dcp_metadata
from ckptctl.containers.reading import Damage
from ckptctl.model import Depth
from tests.formats import helpers as h

DCP = h.FORMATS["dcp"]


def listing(*items, fqn=None, **more):
    stored = [
        [
            fqn or {"fqn": "w", "offset": [0]},
            {"relative_path": n, "offset": o, "length": s, **more},
        ]
        for n, o, s in items
    ]
    return h.pickled({"storage_data": stored})


def test_an_empty_shard_is_valid_and_not_needed(tmp_path):
    path = h.copy("dcp-empty-shard", tmp_path)
    empty = path / "step-20" / "__1_0.distcp"
    assert empty.stat().st_size == 0 and h.scan(path).ranks == (0, 1)
    empty.unlink()
    assert h.latest(h.scan(path, Depth.data)) == 20


def test_a_shard_that_is_too_long(tmp_path):
    path = h.copy("dcp-2rank", tmp_path)
    shard = path / "step-40" / "__1_0.distcp"
    h.rewrite(shard, shard.read_bytes() + b"\0")
    problem = h.at(h.scan(path), 40).saves[0].problem
    assert "too long" in problem.message and problem.ranks == (1,)


def test_a_shard_of_zeros_of_the_right_size(tmp_path):
    path = h.copy("dcp-2rank", tmp_path)
    shard = path / "step-40" / "__0_0.distcp"
    h.rewrite(shard, bytes(shard.stat().st_size))
    assert h.latest(h.scan(path)) == 30


def test_the_trainers_pick_depends_on_the_name(tmp_path):
    path = h.copy("dcp-2rank", tmp_path)
    (path / "step-40/.metadata").rename(path / "step-40/.metadata.tmp")
    run = h.scan(path)
    assert run.series[0].pointer == str(path / "step-30")
    assert [save.step for save in DCP.repair(run, h.at(run, 30)).aside] == [40]
    for save in h.saves(path):
        save.rename(path / save.name.replace("step-", "checkpoint-"))
    run = h.scan(path)
    assert (run.format, run.series[0].pointer) == ("dcp", str(path / "checkpoint-40"))


def test_a_step_pattern_finds_other_names(tmp_path):
    path = h.copy("dcp-2rank", tmp_path)
    for save in h.saves(path):
        save.rename(path / f"v2-{h.step_of(save)}.dcp")
    assert h.sites(path) == []
    assert h.latest(h.scan(path, step_pattern=re.compile(r"-(\d+)"))) == 40


def test_the_world_size_binds_only_saves_with_metadata_per_rank():
    assert h.latest(h.scan(h.RUNS / "dcp-2rank", world_size=8)) == 40
    assert h.latest(h.scan(h.RUNS / "dcp-per-rank", world_size=8)) is None


def test_a_rank_that_wrote_nothing_of_its_own_metadata(tmp_path):
    path = h.copy("dcp-per-rank", tmp_path)
    h.remove(path, "step-30/__1*")
    assert h.latest(h.scan(path)) == 20


def test_a_final_save_of_the_weights_alone_keeps_the_last_full_one(tmp_path):
    path = h.copy("dcp-2rank", tmp_path)
    shutil.copytree(h.RUNS / "dcp-empty-shard/step-20", path / "step-50")
    run = h.scan(path)
    assert (h.latest(run), list(h.holds(run))) == (40, [40])


def test_a_tensor_may_be_named_like_a_field():
    raw = listing(("__0_0.distcp", 0, 5), fqn={"fqn": "relative_path", "offset": [0]})
    assert dcp_metadata.parse(raw).shards["__0_0.distcp"].size == 5


def test_a_changed_field_name_does_not_hide_the_shards():
    raw = (h.RUNS / "dcp-2rank/step-10/.metadata").read_bytes()
    with pytest.raises(Damage):
        dcp_metadata.parse(raw.replace(b"relative_path", b"relative_pbth"))


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    path = h.copy("dcp-2rank", tmp_path)
    h.rewrite(path / "step-40/.metadata", h.pickled(Trap()))
    assert h.latest(h.scan(path)) == 30 and not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    "raw",
    [
        b"\x80\x04\x8d" + b"\xff" * 8,
        b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little"),
        listing(("../step-30/__0_0.distcp", 0, 5)),
        listing(("__0_0.distcp", 0, 10**5000)),
        listing(("__0_0.distcp", -1, 5)),
        listing(("__0_0.distcp", 0, 5), ("__0_0.distcp", 0, 5)),
    ],
    ids=["string", "bytes", "outside", "huge", "negative", "overlap"],
)
def test_absurd_metadata_is_damage(raw):
    with pytest.raises(Damage):
        dcp_metadata.parse(raw)


@pytest.mark.parametrize(
    ("more", "whole"),
    [({}, False), ({"transform_descriptors": ["zstd/1"]}, True), ({"fqn": {"fqn": "own"}}, True)],
)
def test_items_that_need_not_be_archives_are_judged_by_size(more, whole, tmp_path):
    (tmp_path / "step-1").mkdir()
    (tmp_path / "step-1/__0_0.distcp").write_bytes(b"x" * 50)
    (tmp_path / "step-1/.metadata").write_bytes(listing(("__0_0.distcp", 0, 50), **more))
    assert h.scan(tmp_path, Depth.data).checkpoints[0].consistent is whole
