"""Small TensorFlow runs whose content the test chooses."""

import shutil

from ckptctl.lineage.selection import Selection
from ckptctl.session import Session
from tests.support import cli_json
from tests.tensorflow import bundles

START = 1_700_000_000


def save(directory, name, content):
    entries, data = bundles.layout({b"w": bundles.numeric(content.encode().ljust(64)[-64:])})
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{name}.index").write_bytes(bundles.index(entries))
    (directory / f"{name}.data-00000-of-00001").write_bytes(data)


def state(directory, entries, times=()):
    lines = [f'model_checkpoint_path: "{entries[-1]}"']
    lines += [f'all_model_checkpoint_paths: "{entry}"' for entry in entries]
    lines += [f"all_model_checkpoint_timestamps: {time}" for time in times]
    (directory / "checkpoint").write_text("\n".join(lines) + "\n")


def run(directory, steps=(100, 200, 300, 400), same=None, start=START):
    """A step holds "DIRECTORY@STEP", unless `same` gives it another run's content."""
    for step in steps:
        save(directory, f"ckpt-{step}", (same or {}).get(step, f"{directory.name}@{step}"))
    times = [start + step for step in steps] if start else ()
    state(directory, [f"ckpt-{step}" for step in steps], times)
    return directory


def copy_save(source, target):
    for file in source.parent.glob(f"{source.name}.*"):
        shutil.copy(file, f"{target}{file.name.removeprefix(source.name)}")
    return target


def kept(path, *args):
    """The reasons for each step that outlives --keep-last 1."""
    (plan,) = cli_json("prune", path, "--keep-last", 1, *args)["runs"]
    return {item["step"]: " | ".join(item["reasons"]) for item in plan["keep"]}


def edges(path, side, *args):
    found = cli_json("lineage", "show", path, *args)[side]
    return [(edge["run"].rpartition("/")[2], edge["step"], edge["evidence"]) for edge in found]


def selected(root, *where, **settings):
    with Session(settings) as session:
        selection = Selection(session, where)
        found = session.runs([session.finder(root)])
        paths = [site.path for site, tree in found if selection.accepts(tree.storage, site)]
        selection.close()
    return [path.removeprefix(f"{root}/") for path in paths]
