"""How often each kind of evidence is right, wrong or silent, on families of real models.

    python benchmarks/lineage.py [--set held-out|tuning] [--keep FOLDER] [--list]

Needs torch, transformers, peft and TensorFlow. Each family is scanned whole, and then with parts
of it deleted before any scan has seen them.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import lineage_families

from ckptctl import lineage

Source = tuple[str, tuple[int, ...]]  # a run or model, and the steps that it may be
WHOLE = "whole family"
# What each kind of child should show.
EVIDENCE = {
    "adapter": "recorded",
    "resumed": "recorded",
    "export": "weights",
    "frozen": "weights",
    "merged": "weights",
    "gentle": "similar",
    "long": "similar",
    "hard": "similar",
    "same seed": "similar",
    "from scratch": "similar",
}


def scenes(truth: dict[str, dict]) -> Iterator[tuple[str, set[str]]]:
    """Each with what is deleted. An export goes with its source, or it would stand in for it."""
    parents = {parent for own in truth.values() for parent in own["parents"]}
    saves = sorted((p for p in parents if p.startswith("pretrain/")), key=step)

    def without(gone: list[str]) -> set[str]:
        exports = (n for n, own in truth.items() if own["kind"] == "export")
        return {*gone, *(name for name in exports if truth[name]["parents"][0] in gone)}

    yield WHOLE, set()
    for save in saves:
        yield "parent deleted", without([save])
    yield "parent's run pruned to its last 2", without(saves[:-2])
    yield "parent's run pruned to its last 1", without(saves[:-1])
    yield "parent's run deleted", {"pretrain", *without(saves)}
    yield "parent's run deleted, exports left", {"pretrain"}
    yield (
        "one base model and its fine-tunes",
        truth.keys() - {"prefixed", "gentle-2", "same-data-2", "second"},
    )


def step(path: str) -> int | None:
    return int(path.rpartition("-")[2]) if "/" in path else None


def answers(family: Path, gone: set[str], names: list[str]) -> dict[str, set[tuple[str, Source]]]:
    """By child: each kind of evidence, with what it names."""
    with tempfile.TemporaryDirectory(dir=family.parent) as scratch:
        top, db = Path(scratch).resolve() / "runs", Path(scratch) / "index.db"
        shutil.copytree(family, top, copy_function=os.link)
        for path in sorted(gone, reverse=True):
            for one in (*top.glob(path), *top.glob(f"{path}.*")):
                (shutil.rmtree if one.is_dir() else os.unlink)(one)
        edges = [*lineage.scan(top, db=db).edges]
        for name in set(names) - gone:
            edges += (
                e for e in lineage.show(top / name, db=db).ancestors if e.evidence == "recorded"
            )
    found = defaultdict(set)
    for edge in edges:
        parent = os.path.relpath(top / edge.parent, top)  # a base that is gone stays as typed
        found[Path(edge.child).name].add((edge.evidence, (parent, edge.possible_steps)))
    return found


def is_right(source: Source, parents: list[str], truth: dict[str, dict]) -> bool:
    """A range must hold the true step. An export of the true parent is as good as the parent."""
    name, steps = source
    if truth.get(name, {}).get("kind") == "export" and truth[name]["parents"][0] in parents:
        return True
    return name in parents or any(f"{name}/checkpoint-{n}" in parents for n in steps)


def score(family: Path, rows: dict[tuple[str, str, str], Counter], listed: bool) -> None:
    truth = json.loads((family / "truth.json").read_text())
    recorded = [name for name, own in truth.items() if EVIDENCE[own["kind"]] == "recorded"]
    whole = {}
    for scene, gone in scenes(truth):
        found = answers(family, gone, [*truth] if scene == WHOLE else recorded)
        whole = whole or found
        for name, own in truth.items():
            lost = any(p in gone or p.partition("/")[0] in gone for p in own["parents"])
            # An answer that a deletion has left as it was is counted once.
            if name in gone or not (scene == WHOLE or lost or found[name] != whole[name]):
                continue
            for evidence in {EVIDENCE[own["kind"]], *(kind for kind, _ in found[name])}:
                named = [source for kind, source in found[name] if kind == evidence]
                right = all(is_right(source, own["parents"], truth) for source in named)
                verdict = "unknown" if not named else "right" if right else "wrong"
                row = rows[evidence, scene, own["kind"] if scene == WHOLE else "all"]
                row[verdict] += 1
                row["range"] += verdict == "right" and any(steps[1:] for _, steps in named)
                if listed and (
                    verdict == "wrong"
                    or (verdict == "unknown" and scene == WHOLE and own["parents"])
                ):
                    print(verdict, evidence, family.name, scene, name, own["parents"], named)


def report(rows: dict[tuple[str, str, str], Counter]) -> None:
    print("| Evidence | Scene | Children | Right | Of those, a range | Wrong | Unknown |")
    print("|---|---|---|--:|--:|--:|--:|")
    for evidence in ("recorded", "weights", "similar"):
        own = {key: row for key, row in rows.items() if key[0] == evidence}
        own[evidence, "**all**", ""] = sum(own.values(), Counter())
        for (_, scene, kind), row in sorted(own.items(), key=lambda item: item[0][1] != WHOLE):
            counts = " | ".join(str(row[key]) for key in ("right", "range", "wrong", "unknown"))
            print(f"| `{evidence}` | {scene} | {kind} | {counts} |")
    gentle = rows["similar", WHOLE, "gentle"] + rows["similar", WHOLE, "long"]
    guesses = sum((row for key, row in rows.items() if key[0] == "similar"), Counter())
    print(
        f"\n`similar` is right for {gentle['right']} of {gentle.total() - gentle['range']} gentle "
        f"and long fine-tunes, and wrong in {guesses['wrong']} of its "
        f"{guesses['right'] + guesses['wrong']} answers."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=["held-out", "tuning"], default="held-out")
    parser.add_argument("--keep", type=Path, help="train here, or use what was trained here")
    parser.add_argument("--list", action="store_true", help="name each wrong or missing answer")
    given = parser.parse_args()
    rows: dict[tuple[str, str, str], Counter] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in lineage_families.SETS[given.set]:
            family = lineage_families.train((given.keep or Path(scratch)).absolute(), recipe)
            score(family, rows, given.list)
    report(rows)


if __name__ == "__main__":
    main()
