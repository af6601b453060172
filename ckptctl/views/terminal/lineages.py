"""`lineage show`, `link`, `unlink` and `identify`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ckptctl import text
from ckptctl.api.lineage import Identity, Linked, Unlinked
from ckptctl.lineage.attempts import Life
from ckptctl.lineage.graph import Edge, Lineage
from ckptctl.views import lineage_words, words
from ckptctl.views.terminal import families
from ckptctl.views.terminal.screen import Piece, Screen

_SHOWN = 20


def _tree(screen: Screen, lineage: Lineage, edges: Sequence[Edge], up: bool, limit: int) -> None:
    below: dict[str, list[Edge]] = {}
    for edge in edges:
        below.setdefault(edge.child if up else edge.parent, []).append(edge)

    def branches(path: str, indent: str) -> list[tuple[Edge, str, bool]]:
        own = below.pop(path, [])  # so that a run reached twice is opened once
        return [(edge, indent, edge is own[-1]) for edge in reversed(own)]

    stack, shown = branches(lineage.run, "  "), 0
    while stack and shown < limit:
        edge, indent, last = stack.pop()
        far, inner = edge.parent if up else edge.child, indent + ("   " if last else "│  ")
        step = lineage_words.source(edge, lineage.nodes[edge.parent])
        screen.line(
            (indent + ("└─ " if last else "├─ "), "dim"),
            (far, "bold"),
            f"  {'at' if up else 'from'} {step}  " if step else "  ",
            (
                f"[{lineage_words.evidence(edge)}]",
                "yellow" if edge.guess or edge.pruned else "green",
            ),
        )
        remarks = lineage_words.detail(edge), lineage_words.summary(lineage.nodes[far])
        for remark in filter(None, remarks):
            screen.line((f"{inner}{'│' if far in below else ' '} {remark}", "dim"))
        stack += branches(far, inner)
        shown += 1
    if shown < len(edges):
        screen.line((f"  {len(edges) - shown:,} more: --all", "dim"))


def _attempts(life: Life) -> Iterator[Sequence[Piece]]:
    spans = [words.span(attempt.first_step, attempt.last_step) for attempt in life.attempts]
    width, digits = max(map(len, spans)), len(str(len(spans)))
    for n, (attempt, span) in enumerate(zip(life.attempts, spans, strict=True)):
        yield (
            (f"  {n + 1:>{digits}}  ", "dim"),
            f"{span:<{width}}  ",
            lineage_words.began(attempt, life),
        )
        for rollback in (rollback for rollback in life.rollbacks if rollback.attempt == n):
            yield (f"  {'':>{digits}}  └─ ", "dim"), (lineage_words.cost(rollback), "magenta")


def _provenance(screen: Screen, lineage: Lineage, show_all: bool) -> None:
    items = [(key, value) for key, value in lineage.provenance.items() if value != ""]
    shown = items if show_all else items[: _SHOWN + 5]
    width = min(30, max((len(key) for key, _ in shown), default=0))
    for key, value in shown:
        for n, word in enumerate(lineage_words.values(value)):
            room = max(40, screen.width - width - 4)
            word = word if show_all or len(word) <= room else f"{word[: room - 3]}..."
            screen.line((f"  {'' if n else key:<{width}}  ", "dim"), word)
    if len(shown) < len(items):
        screen.line((f"  {len(items) - len(shown):,} more: --all", "dim"))


def show(lineage: Lineage, show_all: bool) -> None:
    if lineage.folder:
        return families.show(lineage, show_all)
    screen, life = Screen(), lineage.nodes[lineage.run].life
    at = "" if lineage.step is None else f"  at step {lineage.step}"
    screen.line((lineage.run, "bold"), at, (f"  {words.checked(lineage.checked)}", "dim"))
    for title, edges in (("Ancestors", lineage.ancestors), ("Descendants", lineage.descendants)):
        screen.line()
        screen.line((title, "bold"), ("" if edges else "  none known", "dim"))
        _tree(screen, lineage, edges, title == "Ancestors", len(edges) if show_all else _SHOWN)
    if life.attempts:
        screen.line()
        screen.line(("Attempts", "bold"))
        for pieces in _attempts(life):
            screen.line(*pieces)
    if lineage.provenance:
        screen.line()
        screen.line(("Provenance", "bold"))
        _provenance(screen, lineage, show_all)
    if not (lineage.ancestors and lineage.descendants):
        folder = text.quote(lineage.run.rpartition("/")[0] or "/")
        screen.line()
        screen.line((f"To look for relatives beside it: ckptctl lineage show {folder}", "dim"))


def show_link(result: Linked) -> None:
    screen = Screen()
    if result.step is None:
        return screen.line(f"Linked {result.child} to the model {result.parent}.")
    screen.line(f"Linked {result.child} to step {result.step} of {result.parent}.")
    if result.protected:
        screen.line("A prune on any machine now keeps that step.")
    else:
        screen.line(("Only a prune that uses this index, or sees the child, keeps it.", "yellow"))


def show_unlink(result: Unlinked) -> None:
    if result.steps:
        Screen().line(
            f"Unlinked {result.child} from {text.steps(result.steps)} of {result.parent}."
        )
    else:
        Screen().line(f"There was no such link from {result.child} to {result.parent}.")


def show_identity(result: Identity) -> None:
    screen = Screen()
    if not result.matches:
        screen.line(f"No indexed run holds or held {result.path}.")
        return screen.next("ckptctl lineage scan FOLDER_OF_RUNS")
    by_weights = any(match.evidence == "weights" for match in result.matches)
    others = [match for match in result.matches if match.path != result.path]
    if by_weights and not others:
        screen.line(f"No other indexed save or model has the weights of {result.path}.")
        return screen.next("ckptctl lineage scan FOLDER_OF_RUNS")
    rows: list[Sequence[Piece]] = [("run", "step", "save", "at its last scan", "evidence")]
    for match in result.matches:
        status = words.REMOVED_BY.get(match.status, match.status)
        if match.evidence == "weights" and match.status == "swept":  # or moved, or deleted by hand
            status = "no longer there"
        status = "the save you named" if match.path == result.path else status
        step = "" if match.step is None else str(match.step)
        name = "" if match.path == match.run else match.path.removeprefix(f"{match.run}/")
        how = "" if match.path == result.path else match.note or "the same checksums"
        state = (status, "" if status == "whole" else "yellow")
        rows.append(((match.run, "bold"), step, name, state, how))
    screen.line(f"{result.path} has the same {'weights' if by_weights else 'content'} as:")
    screen.table([row if by_weights else row[:-1] for row in rows], right=(1,))
    if by_weights and len({(m.run, m.step) for m in others}) > len({m.run for m in others}):
        screen.line(("Equal weights in several saves prove the run and not the step.", "dim"))
