"""Files in an archive tier cannot be read, so their saves are unjudged: kept, and never counted."""

from __future__ import annotations

from dataclasses import replace

from ckptctl.model import ARCHIVED, Depth, Problem, Run, Save
from ckptctl.storage import Tree

# What a check answers when the store refuses a read. It is no damage, and never stays on a save.
UNREADABLE = Problem(ARCHIVED, Depth.files, spares_weights=True)
NOTE = (
    "Saves with files in an archive tier are not checked, never deleted, and cannot be "
    "loaded until the store has restored them."
)


def archived(save: Save) -> Save:
    return save._replace(unjudged=ARCHIVED)


def marked(run: Run, tree: Tree, ask: bool) -> Run:
    """The run with what its listings show. `ask`: look up each file of which they cannot tell."""
    cold, unsure = tree.archived(), tree.archived(maybe=True) if ask else set()
    if not cold and not unsure:
        return run
    saves = [save for checkpoint in run.checkpoints for save in checkpoint.saves]
    files = [file for save in saves for file in save.files + save.also_checked]
    files += [file for leftover in run.leftovers for file in leftover.files]
    asked = sorted(unsure.intersection(file.path for file in files))
    answers = tree.storage.each(tree.storage.is_archived, asked)
    cold.update(path for path, answer in zip(asked, answers, strict=True) if answer)

    def mark(save: Save) -> Save:
        return (
            archived(save) if any(f.path in cold for f in save.files + save.also_checked) else save
        )

    return replace(
        run,
        checkpoints=tuple(replace(c, saves=tuple(map(mark, c.saves))) for c in run.checkpoints),
        leftovers=tuple(
            replace(item, archived=any(file.path in cold for file in item.files))
            for item in run.leftovers
        ),
    )
