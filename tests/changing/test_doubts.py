"""What stays because ckptctl cannot be sure of the world's size, a save, or the trash."""

import pytest

from ckptctl.errors import NoUsableCheckpoint
from ckptctl.model import File, Problem, Repair, Series
from ckptctl.retention import gate
from ckptctl.retention.facts import Permissions, Trashed
from tests.changing.values import BROKEN, UNFINISHED, kept, known, planned, saved, with_rank

SERIES = (Series("/r"), Series("/r/rank", 0))
EXTRA = {"series": 1, "extra_rank": True}


def test_a_checkpoint_stays_that_is_whole_but_for_ranks_past_the_world_size():
    checkpoints = [
        with_rank(saved(1), problem=BROKEN, **EXTRA),
        saved(2, complete=False),
        with_rank(saved(3, problem=BROKEN), **EXTRA),
        with_rank(saved(4), **EXTRA),
        with_rank(saved(5), **EXTRA),
    ]
    facts = known(*checkpoints, series=SERIES)
    assert (kept(facts), kept(facts, Permissions(doubtful=True))) == ([1, 2, 5], [5])


def test_the_saves_of_ranks_past_the_world_size_never_go():
    plan = planned(known(with_rank(saved(1), **EXTRA), with_rank(saved(2), **EXTRA), series=SERIES))
    assert [save.path for n in plan.remove for save in plan.going(n).saves] == ["/r/1"]


def test_a_directory_that_cannot_be_judged_moves_only_when_the_step_is_named():
    facts = known(saved(1))
    wanted = Repair(aside=saved(2, unjudged="DeepSpeed state").saves)
    with pytest.raises(NoUsableCheckpoint, match="DeepSpeed"):
        gate.repair(facts, facts.run.checkpoints[0], wanted, False, True)
    assert gate.repair(facts, facts.run.checkpoints[0], wanted, True, True).never_emptied


def test_an_unjudged_save_counts_as_torn_only_if_it_has_files_of_the_trainers():
    def move(**fields):
        facts = known(saved(1), saved(2, unjudged="DeepSpeed state", **fields), latest=0)
        first, last = facts.run.checkpoints
        return gate.repair(facts, first, Repair(aside=last.saves), False, True)

    assert move(problem=UNFINISHED).warnings
    for fields in {"problem": UNFINISHED, "files": ()}, {"problem": Problem("absent")}:
        with pytest.raises(NoUsableCheckpoint):
            move(**fields)


def emptied(left, files):
    trashed = Trashed("/t", tuple(File(f"/t/{n}", size, 1, "") for n, size in files.items()), ())
    return bool(gate.empty_trash(known(left, trash=[trashed])).files)


@pytest.mark.parametrize(
    "doubt", [{"outside": True}, {"barred": "another world"}, {"has_model": False}]
)
def test_the_trash_stays_unless_the_run_has_a_sound_checkpoint_of_its_own(doubt):
    assert (emptied(saved(1), {"2/f": 1}), emptied(saved(1, **doubt), {"2/f": 1})) == (True, False)


def directory(*names, **fields):
    files = tuple(File(f"/r/1/{name}", 10, 1, "") for name in names)
    return saved(1, files=files, directories=("/r/1",), **fields)


@pytest.mark.parametrize("name", ["optimizer.pt", "critic/model", "actor/optim"])
def test_the_trash_stays_if_it_has_an_optimizer_or_a_role_that_the_run_lacks(name):
    assert not emptied(directory("model", "actor/model"), {f"2/{name}": 1})
    assert emptied(directory("model", name), {f"2/{name}": 1})


@pytest.mark.parametrize(
    ("files", "goes"), [({"2/a": 12, "3/a": 12}, True), ({"2/a": 7, "2/b": 6}, False)]
)
def test_beside_weights_alone_a_much_larger_save_stays_in_the_trash(files, goes):
    assert emptied(directory("a"), files)
    assert emptied(directory("a", no_optimizer=True), files) == goes
