"""`strip`: plan which checkpoints lose their resume state and, when asked, remove it."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Unpack

from ckptctl.api.prune import Prune, grace_seconds, meet
from ckptctl.changes.policies import Policies, PolicySource
from ckptctl.changes.strip import Stripping
from ckptctl.retention.facts import Permissions
from ckptctl.session import Paths, Session, Settings


def strip(
    paths: Paths,
    policy: PolicySource | Sequence[PolicySource],
    *,
    apply: bool = False,
    trash: bool = False,
    include_unlisted: bool = False,
    include_abandoned: bool = False,
    include_doubtful: bool = False,
    include_diverged: bool = False,
    grace: str | timedelta = "1h",
    where: Sequence[str] = (),
    **settings: Unpack[Settings],
) -> Prune:
    """Plan a strip, and with `apply` carry it out: what `policy` does not keep stays as weights.

    As `prune`, but a policy file's rules are those under `[strip]`, and each run's `remove` lists
    the checkpoints that lose their resume state, with its bytes.
    """
    allowed = Permissions(
        unlisted=include_unlisted,
        abandoned=include_abandoned,
        doubtful=include_doubtful,
        diverged=include_diverged,
        grace=grace_seconds(grace),
    )
    with Session(settings, for_prune=True) as session:
        policies = Policies(session, policy, "strip")
        return meet(session, paths, Stripping(trash), policies, allowed, where, apply)
