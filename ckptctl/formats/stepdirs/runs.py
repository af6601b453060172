"""From step directories to a Run."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

from ckptctl import text
from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs import extras, neighbours, stripped, times
from ckptctl.formats.stepdirs.draft import Draft, Notes, Steps
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.formats.stepdirs.layout import Layout
from ckptctl.model import Checkpoint, Cut, Depth, Run, Save, Series
from ckptctl.storage import Tree

FEW = 100  # saves: listing this many is cheap, and it lets `latest` warn of a rollback


def load(
    layout: Layout, tree: Tree, path: str, steps: Steps, options: Options, cut: Mapping[str, Cut]
) -> Run:
    draft = Draft(tree, path, options)
    layout.point(draft, steps)
    _judge(layout, draft, steps, cut)
    current = [folder for folder in draft.folders if not folder.cut]
    draft.findings += times.suspect_rollback(current, options.in_order)
    draft.findings += times.suspect_overwrite(current)
    for one, other in pairwise(draft.folders):
        if one.step == other.step:
            one.keep(f"{other.name} has the same step")
            other.keep(f"{one.name} has the same step")
    layout.annotate(draft)
    return _run(layout, draft)


def peek(layout: Layout, tree: Tree, path: str, steps: Steps, options: Options) -> Run | None:
    """The trainer's pick, what is above it, and the save before it to compare it with."""
    if len(steps) <= (layout.few_saves or FEW):
        return None
    draft = Draft(tree, path, options)
    layout.point(draft, steps)
    paths = [f"{path}/{name}" for _, name in steps]
    if draft.pointer not in paths[2:]:
        return None
    at = paths.index(draft.pointer)
    _judge(layout, draft, steps[at - 1 :], {})
    pair = draft.folders[:2]
    if [f.path for f in pair] != paths[at - 1 : at + 1] or any(
        f.barred or not f.usable for f in pair
    ):
        return None
    alike = [(folder.pieces, {*extras.kinds(folder).values()}) for folder in pair]
    if alike[0] != alike[1] or not layout.stands_alone(draft, pair[1]):
        return None
    return _run(layout, draft)


def load_one_of(
    layout: Layout,
    tree: Tree,
    top: str,
    steps: Steps,
    options: Options,
    cut: Mapping[str, Cut],
    path: str,
) -> Run:
    """One save of the run at `top`, judged beside the others as though it were the pick."""
    draft = Draft(tree, top, options, pointer=path, named=True)
    _judge(layout, draft, steps, cut)
    folders = [folder for folder in draft.folders if folder.path == path]
    return _single(layout, Draft(tree, path, options, folders, over_limit=draft.over_limit))


def load_lone(layout: Layout, tree: Tree, path: str, options: Options) -> Run:
    step = layout.lone_step(tree, path)
    if step is None:
        named = re.search(r"(?:step|checkpoint|ckpt)[-_=]?([0-9]{1,18})\b", text.name(path))
        step = int(named[1]) if named else None
    folders = [layout.folder(tree, path, step, options)]
    stripped.accept(folders)
    return _single(layout, Draft(tree, path, options, folders))


def _single(layout: Layout, draft: Draft) -> Run:
    draft.pointer = draft.path
    for folder in draft.folders:
        folder.keep("the path names this save, not its run")
    return _run(layout, draft)


def _judge(layout: Layout, draft: Draft, steps: Steps, cut: Mapping[str, Cut]) -> None:
    tree, links = draft.tree, draft.tree.list(draft.path).links

    def survey(item: tuple[int, str], skim: bool = False) -> Folder:
        folder = layout.folder(tree, f"{draft.path}/{item[1]}", item[0], draft.options, skim)
        folder.keep_if_linked(item[1] in links)
        folder.cut = folder.path in cut and folder.path != draft.pointer
        return folder

    paths = [f"{draft.path}/{name}" for _, name in steps]
    if layout.skims and draft.options.in_full and draft.pointer in paths:
        folders = _skim(draft, survey, steps, paths.index(draft.pointer))
    else:
        folders = tree.storage.each(survey, steps)
    # The user's own files, as a prune leaves them, are no save unless the trainer picks them.
    draft.folders = [f for f in folders if not f.foreign or f.path == draft.pointer]
    kept = set(draft.folders)
    draft.strays = tuple(
        f.save() for f in folders if f not in kept and layout.picks_by_name(f.name)
    )
    layout.judge(draft)
    neighbours.mark_weights_only(draft.folders, None if draft.named else draft.pointer)
    stripped.accept(draft.folders)
    draft.findings += extras.compare(draft.folders)


def _skim(
    draft: Draft, survey: Callable[[tuple[int, str], bool], Folder], steps: Steps, pick: int
) -> Sequence[Folder]:
    """In full from the trainer's pick up, and below it until enough of them are usable."""
    folders = [*draft.tree.storage.each(lambda n: survey(steps[n], n < pick), range(len(steps)))]
    # Whether a save lacks what older ones have also depends on the save before it.
    shapes = {(frozenset(f.pieces), f.ranks) for f in folders if f.finished and f.has_model}
    wanted = (draft.options.in_full or 0) + (len(shapes) > 1)
    for n in reversed(range(pick + 1)):
        if wanted and folders[n].skimmed:
            folders[n] = survey(steps[n], False)
        wanted -= bool(wanted and folders[n].usable and not folders[n].barred)
    return folders


def _run(layout: Layout, draft: Draft) -> Run:
    damage = draft.options.depth > Depth.state
    checkpoints = [
        Checkpoint(
            folder.step,
            (folder.save(damage, sized=not draft.options.resume_only),),
            ranks=folder.ranks,
            time=(time := folder.time),
            estimated=time is not None and folder.timestamp is None,
            abandoned=folder.cut,
            cut=folder.cut,
            barred=folder.barred,
            metrics=folder.metrics,
            irregular=folder.irregular,
            ended=folder.ended,
        )
        for folder in draft.folders
    ]
    for folder in draft.swept:
        name = Save(folder.path, 0, None, folder.step, presence="swept")
        checkpoints.append(Checkpoint(folder.step, (name,), time=folder.time, estimated=True))
    if draft.swept:  # otherwise the order is the folders', which a format may have changed
        checkpoints.sort(key=lambda checkpoint: checkpoint.step or 0)
    best = sorted(draft.folders, key=lambda f: (bool(f.ranks), f.usable, not f.barred))
    return Run(
        draft.path,
        layout.name,
        (Series(draft.path, None, draft.pointer, draft.pointer_fault),),
        tuple(checkpoints),
        ranks=best[-1].ranks if best else (),
        leftovers=tuple(draft.leftovers),
        findings=(*draft.findings, *(f for folder in draft.folders for f in folder.findings)),
        needs_repair=draft.needs_repair,
        over_limit=draft.over_limit,
        detail=Notes(draft.strays, draft.pointer_file, tuple(draft.edits), draft.own_notes),
    )
