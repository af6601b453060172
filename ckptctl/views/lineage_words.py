"""What the terminal, the graph exports and the HTML page say about lineage."""

from __future__ import annotations

import json

from ckptctl import text
from ckptctl.lineage.attempts import Attempt, Life, Rollback
from ckptctl.lineage.graph import Edge, Lineage, Node
from ckptctl.views import words

_FATES = {**words.REMOVED_BY, "archived": "archived", "gone": "no longer there"}


_KINDS = {
    "model": "exported model",
    "adapter": "adapter",
    "SavedModel": "SavedModel",
    "hub": "on a hub, not fetched",
    "path": "not located",
}
_NAMES = {"content": "same content", "weights": "same weights", "similar": "similar weights"}


def _doubt(edge: Edge) -> str:
    if not edge.guess:
        return ""
    if edge.evidence == "content":
        return "direction is a guess"
    if edge.evidence == "recorded":
        return f"a guess: {edge.note}"
    return "a guess" + (f", margin {edge.margin:.1f}" if edge.margin else "")


def evidence(edge: Edge) -> str:
    """Why two runs are taken for parent and child, and what became of the parent's checkpoint."""
    kinds = " + ".join(_NAMES.get(kind, kind) for kind in (edge.evidence, *edge.also))
    return ", ".join(filter(None, [kinds, _doubt(edge), _FATES.get(edge.state)]))


def detail(edge: Edge) -> str:
    """What was seen, less what `evidence` says."""
    said = f"the {_NAMES[edge.evidence]}" if edge.evidence in _NAMES else ""
    return edge.note.removeprefix(said).lstrip(",;: ")


def source(edge: Edge, parent: Node) -> str:
    """Which of the parent's checkpoints it is. Empty where the parent has only one."""
    if edge.final_model:
        return "the final model"
    if edge.steps[1:]:
        span = f"one of steps {min(edge.steps)} to {max(edge.steps)}"
        return span if edge.step is None else f"{span}, likeliest {edge.step}"
    if (
        edge.step is None
        and not edge.steps
        and (parent.kind != "run" or edge.evidence != "content")
    ):
        return "" if parent.kind != "run" or parent.absent else "an unknown step"
    return text.steps(edge.possible_steps)


def reason(edge: Edge) -> str:
    """Why a change keeps the parent's checkpoint."""
    sure = not edge.guess and not edge.steps[1:]
    unproven = edge.guess and edge.evidence == "recorded"
    name = "shared history" if unproven else _NAMES.get(edge.evidence, edge.evidence)
    facts = ", ".join(filter(None, [name, _doubt(edge)]))
    lift = "" if sure else "; see lineage link"
    return f"{'parent' if sure else 'perhaps the parent'} of {edge.child} ({facts}{lift})"


def summary(node: Node) -> str:
    life = node.life
    facts = [_KINDS.get(node.kind), node.absent]
    if len(life.phases) > 1:
        phases = (f"{text.name(p.name)} {p.first_step} to {p.last_step}" for p in life.phases)
        facts.append(", then ".join(phases))
    elif life.attempts:
        facts.append(words.span(life.attempts[0].first_step, life.attempts[-1].last_step))
    if len(life.attempts) > 1:
        facts.append(text.count(len(life.attempts), "attempt"))
    if abandoned := [step for rollback in life.rollbacks for step in rollback.abandoned]:
        facts.append(f"abandoned {text.steps(abandoned)}")
    return ", ".join(filter(None, facts))


def confirmation(lineage: Lineage) -> str | None:
    """The command that makes the first guess certain."""
    for edge in (edge for edge in lineage.edges if edge.guess and not edge.final_model):
        step = min(edge.steps, default=None) if edge.step is None else edge.step
        parent = edge.parent if step is None else f"{edge.parent}@{step}"
        return f"ckptctl lineage link {text.quote(edge.child)} {text.quote(parent)}"
    return None


def legend(lineage: Lineage) -> str:
    if not any(edge.guess and edge.margin for edge in lineage.edges):
        return ""
    return " At margin 2, the next nearest save is twice as far."


def census(lineage: Lineage) -> str:
    """`8 runs and 3 exported models; 9 links, of which 2 are guesses`"""
    runs = sum(lineage.nodes[path].kind == "run" for path in lineage.members)
    held = {"run": runs, "exported model": len(lineage.members) - runs}
    links = text.count(len(lineage.edges), "link") if lineage.edges else "no known link"
    if guesses := sum(edge.guess for edge in lineage.edges):
        links += f", of which {guesses:,} {'are guesses' if guesses > 1 else 'is a guess'}"
    return f"{' and '.join(text.count(n, what) for what, n in held.items() if n)}; {links}"


def began(attempt: Attempt, life: Life) -> str:
    parts = [f"phase {text.name(attempt.phase)}"] if len(life.phases) > 1 else []
    if attempt.began == "restart":
        pause = text.duration(attempt.pause_seconds or 0)
        parts.append(f"after a pause of {pause}, probably a restart")
    elif attempt.began == "rollback":
        parts.append("after a rollback")
    elif attempt.began == "renumbered":
        parts.append("after a resume, with numbers that started again")
    return ", ".join(parts)


def cost(rollback: Rollback) -> str:
    lost = text.count(rollback.lost_steps, "step")
    if rollback.lost_seconds:
        lost += f" and {text.duration(rollback.lost_seconds)}"
    if rollback.to_step is None:
        return f"abandoned {text.steps(rollback.abandoned)}: lost at least {lost}"
    return f"abandoned {text.steps(rollback.abandoned)}: lost {lost} since step {rollback.to_step}"


def values(value: object) -> list[str]:
    """One key of a manifest or a trial, a line for each of its values."""
    items = value if isinstance(value, list) else [value]
    return [i if isinstance(i, str) else json.dumps(i, ensure_ascii=False) for i in items]
