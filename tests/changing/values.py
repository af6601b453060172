"""Runs built from values alone, in which nothing stays but by the rule under test."""

from dataclasses import replace

from ckptctl.model import Checkpoint, Depth, File, Problem, Run, Save, Series
from ckptctl.retention import gate
from ckptctl.retention.facts import Claims, Facts, Permissions
from ckptctl.retention.policy import Policy
from ckptctl.scores import Scores

HOUR, DAY = 3600, 86400
NOW = 20003 * DAY + 12 * HOUR  # noon on a Monday
BROKEN = Problem("weights truncated", Depth.index)
NO_OPTIMIZER = Problem("optimizer truncated", Depth.index, spares_weights=True)
UNFINISHED = Problem("no marker", unfinished=True)


def saved(step, written=1, **fields):
    """A checkpoint of one save, with the fields of either."""
    own = {name: fields.pop(name) for name in [*fields] if name in Save._fields}
    path = own.get("path", f"/r/{fields.get('phase', '')}{step}")
    save = Save(path, 0, None, step, (File(f"{path}/f", 10, written, ""),))._replace(**own)
    return Checkpoint(step, (save,), **fields)


def with_rank(checkpoint, **fields):
    """The same, with a rank's save beside the shared one."""
    rank = saved(checkpoint.step, path=f"{checkpoint.saves[0].path}-rank", rank=0, **fields)
    return replace(checkpoint, saves=(*checkpoint.saves, *rank.saves))


def known(*checkpoints, latest=-1, series=None, leftovers=(), **given):
    run = Run("/r", "any", series or (Series("/r"),), checkpoints, leftovers=leftovers)
    given = {"live": False, "claims": Claims(), **given}
    return Facts(run, latest % len(checkpoints), NOW, **given)


def planned(facts, allowed=None, metrics=None, **rules):
    policy, saves = Policy(**rules), {c.saves[0].path: c for c in facts.run.checkpoints}
    name = policy.metric[0]
    values = {p: metrics.get(c.step) if metrics else c.metrics.get(name) for p, c in saves.items()}
    return gate.prune(facts, [(policy, Scores(name, "", values))], allowed or Permissions())


def kept(facts, allowed=None, metrics=None, **rules):
    """The steps that stay, oldest first. With no rule given, only protections keep."""
    plan = planned(facts, allowed, metrics, **rules)
    return [facts.run.checkpoints[n].step for n in plan.keep]
