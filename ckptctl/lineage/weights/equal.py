"""`weights` evidence: a model holds values that another run's training produced.

Equal values alone prove nothing. Both models may have them from one seed, a formula or a third
model. They prove descent only where the parent's own saves show that it made them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckptctl import text
from ckptctl.lineage.graph import Edge, EvidenceKind
from ckptctl.lineage.weights import overlap, space
from ckptctl.lineage.weights.lines import Line
from ckptctl.lineage.weights.overlap import Overlap
from ckptctl.lineage.weights.samples import BLANK, Precision


class Found(NamedTuple):
    edges: list[Edge]
    whole: bool = False  # it begins as another's weights, with nothing of its own
    doubt: str = ""  # why that gives no edge


class _Proof(NamedTuple):
    parent: Line
    positions: list[int]  # the saves that the child may have come from
    shared: Overlap
    made: frozenset[int]  # the child's matrices that the parent is seen to have trained


def same_weights(shared: Overlap) -> str:
    return "the same weights" + (f", cast to {shared.cast}" if shared.cast else "")


class Makers:
    """Who made each value that some line begins with. One pass, so no two runs are compared."""

    def __init__(self, lines: Sequence[Line]) -> None:
        firsts = [line.sample(0) for line in lines if line.may_be_child]
        wanted = {spot for sample in firsts for spot in sample.matrix_spots()} - {BLANK}
        casts = {precision for sample in firsts for precision in overlap.casts_in(sample)}
        self._made: dict[bytes, list[tuple[Line, int]]] = {}
        self._starts: dict[frozenset[bytes], dict[tuple[int | None, Precision], list[Line]]] = {}
        for line in lines:
            for precision in casts:
                self._add(line, precision, wanted)

    def _add(self, line: Line, precision: Precision, wanted: set[bytes]) -> None:
        first = line.sample(0).cast(precision)
        if precision != "float32" and first.raw == line.sample(0).raw:
            return
        kinds = self._starts.setdefault(first.heads(), {})
        kinds.setdefault((line.step(0), line.sample(0).precision), []).append(line)
        given = {*first.matrix_spots()}
        for position in range(1, len(line.saves)):
            spots = line.sample(position).cast(precision).matrix_spots()
            for spot in wanted.intersection(spots) - given:
                self._made.setdefault(spot, []).append((line, position))

    def parents(self, child: Line) -> Found:
        held: dict[Line, set[int]] = {}
        for spot in child.sample(0).matrix_spots():
            for line, position in self._made.get(spot, ()):
                held.setdefault(line, set()).add(position)
        held.pop(child, None)
        proofs = [p for line, own in held.items() if (p := _proof(child, line, sorted(own)))]
        whole = [proof for proof in proofs if proof.shared.same]
        if whole:
            return _copied(child, whole)
        # A run's first save has no earlier one to be compared with.
        return self._from_first_save(child) or Found([*_frozen(child, proofs)])

    def _from_first_save(self, child: Line) -> Found | None:
        sample, step = child.sample(0), child.step(0)
        ranks: dict[int, list[Line]] = {}
        twin = None
        for (theirs, precision), lines in self._starts.get(sample.heads(), {}).items():
            if theirs is not None and theirs > 1 and (child.is_model or child.starts_untrained):
                ranks.setdefault(0, []).extend(lines)  # it had trained by then
            elif step is None and theirs is None and precision != sample.precision:
                ranks.setdefault(1, []).extend(lines)  # a cast has one direction
            elif (theirs, step) in ((None, 0), (1, None)):
                ranks.setdefault(2, []).extend(lines)  # only likely
            else:
                twin = twin or next((line for line in lines if line.run != child.run), None)
        for rank, lines in sorted(ranks.items()):
            others = (
                line for line in lines if line.run != child.run and (rank or not line.is_model)
            )
            if proofs := [proof for line in others if (proof := _start(child, line))]:
                return _copied(child, proofs, sure=rank < 2)
        if twin and len(child.saves) == 1 and overlap.between(sample, twin.sample(0)).same:
            return Found([], doubt=_either(twin))
        return None


def _either(other: Line) -> str:
    return f"has the same weights as {other.run}: either is a copy, or one seed was trained twice"


def _start(child: Line, parent: Line) -> _Proof | None:
    """Unless nothing in the sample ever moved: then the parent may have begun with the child."""
    shared = overlap.between(child.sample(0), parent.sample(0))
    if not shared.same:
        return None
    positions = [0]
    for position in range(1, len(parent.saves)):
        if not overlap.between(child.sample(0), parent.sample(position)).same:
            return _Proof(parent, positions, shared, frozenset())
        positions.append(position)
    steps = {parent.step(n) for n in positions} - {None}
    return None if len(steps) > 1 else _Proof(parent, positions, shared, frozenset())


def _proof(child: Line, parent: Line, positions: Sequence[int]) -> _Proof | None:
    sample = child.sample(0)
    shared = {n: overlap.between(sample, parent.sample(n)) for n in positions}
    best = max(positions, key=lambda n: (shared[n].same, len(shared[n].pairs)))
    pairs, save = shared[best].pairs, parent.sample(best)
    made = []
    if shared[best].same and not shared[best].cast and save.precision == "float32":
        # Every digit of every matrix agrees, so it is enough that most of them moved at all.
        given = parent.sample(0).heads()
        moved = [pair for pair in pairs if save.head(pair.theirs) not in given]
        made = moved if 2 * len(moved) > len(pairs) else []
    made = made or [pair for pair in pairs if overlap.trained(parent.sample(0), save, pair)]
    if not made:
        return None
    if shared[best].same:
        possible = [n for n in positions if shared[n].same]
    elif child.step(0) == parent.step(best) is not None and not _stays(child, made):
        return None  # two runs of one seed may be alike in a part, step for step
    elif not space.related(parent.sample(positions[0] - 1), parent.sample(positions[0])):
        return None  # the earlier saves are another job's, in a directory that was reused
    else:
        possible = [best]
        for way in (-1, 1):
            near = best + way
            while 0 < near < len(parent.saves) and not any(
                overlap.trained(parent.sample(near), save, pair) for pair in pairs
            ):
                possible.append(near)
                near += way
    return _Proof(parent, sorted(possible), shared[best], frozenset(pair.ours for pair in made))


def _stays(child: Line, pairs: Sequence[overlap.Pair]) -> bool:
    later = [one.sample for one in child.saves if one.entry.step not in (None, child.step(0))]
    return bool(later) and {child.sample(0).head(p.ours) for p in pairs} <= later[0].heads()


def _copied(child: Line, proofs: Sequence[_Proof], sure: bool = True) -> Found:
    """The child begins with the whole of a save."""
    ahead = {one.sample.heads() for one in child.saves} - {child.sample(0).heads()}
    for parent, positions, *_ in proofs if ahead else ():
        if any(one.sample.heads() in ahead for one in parent.saves[positions[-1] + 1 :]):
            return Found([], True, _either(parent))
    # A run that has taken steps may have made these weights itself, from the same seed. Or it is
    # the original, pruned since the other was copied from it.
    sure = sure and (child.is_model or child.step(0) == 0)
    return Found(_edges(child, proofs, sure), whole=True)


def _frozen(child: Line, proofs: Sequence[_Proof]) -> Iterator[Edge]:
    """The nearest parent has the most. An earlier one adds nothing; a second tower does."""
    equals: dict[frozenset[int], list[_Proof]] = {}
    for proof in proofs:
        equals.setdefault(frozenset(pair.ours for pair in proof.shared.pairs), []).append(proof)
    explained: set[int] = set()
    for matrices in sorted(equals, key=len, reverse=True):
        if own := [proof for proof in equals[matrices] if not proof.made <= explained]:
            explained |= matrices
            yield from _edges(child, own)


def _edges(child: Line, proofs: Sequence[_Proof], sure: bool = True) -> list[Edge]:
    """Copies of a run are equally likely parents. Those that are gone come last."""
    there = [p for p in proofs if any(one.entry.status == "present" for one in p.parent.saves)]
    proofs = there or proofs
    rivals = len({proof.parent.run for proof in proofs}) - 1
    found = []
    for parent, positions, shared, _ in proofs:
        note = same_weights(shared)
        if not shared.same:
            total = len(child.sample(0).layout.matrices)
            note = f"{len(shared.pairs)} of {total} sampled matrices are unchanged"
        if len({parent.step(n) for n in positions} - {None}) > 1:
            note += "; several saves have them, which proves the run and not the step"
        if rivals:
            note += f"; {text.count(rivals, 'other run')} with the same weights may be the parent"
        if not sure:
            note += "; but either may have come first"
        is_copy = shared.same and child.second is None and not parent.is_model
        evidence: EvidenceKind = "weights" if sure or is_copy else "similar"
        found.append(parent.edge(child, positions, evidence, note, guess=rivals > 0 or not sure))
    return found
