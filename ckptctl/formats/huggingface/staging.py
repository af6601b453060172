"""The Trainer's directories other than `checkpoint-N`."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ckptctl.formats.huggingface import names
from ckptctl.formats.stepdirs.draft import Draft, Steps
from ckptctl.formats.stepdirs.folder import Folder
from ckptctl.formats.stepdirs.layout import Layout, numbered
from ckptctl.model import Leftover
from ckptctl.storage import Listing, Tree

UPLOADED = "last-checkpoint"  # under hub_strategy="checkpoint", in the model's repository
_STAGED = "tmp-checkpoint-"  # some versions write a save here, and then rename it


def with_upload(layout: Layout, tree: Tree, path: str, steps: Steps) -> Steps:
    """The Trainer never picks it by itself, so once it has finished a save, those are the run."""
    upload = f"{path}/{UPLOADED}"
    if UPLOADED not in tree.list(path).dirs or not layout.recognises(tree, upload):
        return steps
    if any(names.STATE in tree.list(f"{path}/{name}").files for _, name in reversed(steps)):
        return steps
    step = layout.lone_step(tree, upload) or 0
    return [(step, UPLOADED), *steps] if all(step < later for later, _ in steps) else steps


def mark_upload(folder: Folder) -> None:
    if folder.name == UPLOADED:
        folder.step = folder.step or None
        folder.keep("it is the save that the Trainer uploaded")


def staged(listing: Listing) -> Steps:
    return numbered(listing, _STAGED)


def leftovers(
    layout: Layout, draft: Draft, is_whole: Callable[[Folder], bool]
) -> Iterator[Leftover]:
    """What is left out here is reported as unread."""
    listing = draft.tree.list(draft.path)
    steps = {folder.step for folder in draft.folders}
    if not (found := staged(listing)):
        return
    usable = (f for f in reversed(draft.folders) if f.usable and not (f.cut or f.barred))
    reached = next((f.step or 0 for f in usable if not f.unjudged and is_whole(f)), -1)
    for step, name in found:
        # Where only one node renamed its directory, this holds the other nodes' ranks.
        if step in steps or name in listing.links:
            continue
        folder = layout.folder(draft.tree, f"{draft.path}/{name}", step, draft.options)
        if folder.unjudged or folder.links or folder.other_state or folder.foreign:
            continue
        if not folder.finished or step < reached:
            save = folder.save()
            yield Leftover(
                save.path, save.files, save.directories, opt_in=save.opt_in or layout.name
            )
