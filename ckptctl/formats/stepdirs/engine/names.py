"""The files that an engine writes, and which of them a load reads."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, product

from ckptctl.formats.stepdirs.engine.record import Record
from ckptctl.model import Role

POINTER, UNIVERSAL_POINTER = "latest", "latest_universal"
SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")
PREFIX = "global_step"
DEFAULT_TAG = re.compile(rf"{PREFIX}(0|[1-9][0-9]{{0,17}})")
MOST_FILES = 200_000

_RANK, _SLICE = "(0|[1-9][0-9]{0,5})", "mp_rank_([0-9]{2}|[1-9][0-9]{2,4})"
_MODEL = re.compile(rf"(?:zero_pp_rank_{_RANK}_)?{_SLICE}_model_states\.pt")
_SHARD = re.compile(rf"(bf16_)?zero_pp_rank_{_RANK}_{_SLICE}_?optim_states\.pt")
_LAYER = re.compile(r"layer_([0-9]{2,5})((?:-[a-z]+_[0-9]+)*)-model_states\.pt")
_EXPERT = re.compile(rf"(layer_[0-9]{{1,5}}_)?expert_{_RANK}_{_SLICE}_model_states\.pt")
_EXPERT_OPTIMIZER = re.compile(rf"expp_rank_{_RANK}_{_SLICE}_optim_states\.pt")
_BESIDE = re.compile(rf"{POINTER}(\.tmp\.[0-9]+)?")


def role(name: str) -> Role | None:
    """The most that a name in a tag tells: see `Needs.role`."""
    if not name.endswith("_states.pt"):
        return None
    if _MODEL.fullmatch(name) or _SHARD.fullmatch(name):
        return "mixed"
    if _LAYER.fullmatch(name) or _EXPERT.fullmatch(name):
        return "weights"
    return "resume" if _EXPERT_OPTIMIZER.fullmatch(name) else None


def is_beside(name: str) -> bool:
    """Whether the engine writes a file of this name beside its tags."""
    return name in SCRIPTS or _BESIDE.fullmatch(name) is not None


@dataclass
class Needs:
    """What a load of one tag reads."""

    replicas: int
    slices: int
    partitioned: bool  # ZeRO-3: the optimizer's files hold the only weights
    sharded: bool
    optimizer: bool | None = None  # whether there is any such state
    files: dict[str, int | None] = field(default_factory=dict)  # with data-parallel ranks
    in_the_way: str | None = None
    too_many: bool = False
    model_role: Role = "mixed"
    shard_role: Role = "mixed"

    @property
    def world(self) -> int:
        return self.replicas * self.slices

    def fits(self, world: int) -> bool:
        """Without ZeRO, any number of replicas can load it."""
        return world == self.world if self.sharded else not world % self.slices

    def role(self, name: str) -> Role:
        if _SHARD.fullmatch(name):
            return self.shard_role
        return self.model_role if _MODEL.fullmatch(name) else role(name) or "weights"


class Tag:
    """The engine's files in one directory. Their names mislead: a tag can be saved again."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(filter(role, names))
        self.models: dict[tuple[int, int], str] = {}  # by slice and rank
        self.shards: dict[tuple[bool, int, int], str] = {}  # by bf16, slice and rank
        self.layers: dict[int, set[str]] = {}  # the suffixes that name each one's slices
        self.experts: dict[tuple[str, int], int] = {}  # how many, by layer and slice
        self.expert_ranks = 0
        self._holders: dict[tuple[str, int], set[int]] = {}  # slices, by layer and expert
        kinds = set()
        for name in self.names:
            if match := _SHARD.fullmatch(name):
                self.shards[bool(match[1]), int(match[3]), int(match[2])] = name
            elif match := _MODEL.fullmatch(name):
                self.models[int(match[2]), int(match[1] or 0)] = name
                kinds.add(match[1] is not None)
            elif match := _LAYER.fullmatch(name):
                self.layers.setdefault(int(match[1]), set()).add(match[2])
            elif match := _EXPERT.fullmatch(name):
                key = match[1] or "", int(match[3])
                self.experts[key] = max(self.experts.get(key, 0), int(match[2]) + 1)
                self._holders.setdefault((key[0], int(match[2])), set()).add(key[1])
            elif match := _EXPERT_OPTIMIZER.fullmatch(name):
                self.expert_ranks = max(self.expert_ranks, int(match[1]) + 1)
        self.partitioned, self.two_stages = True in kinds, len(kinds) > 1
        self.two_precisions = len({bf16 for bf16, _, _ in self.shards}) > 1

    @property
    def marker(self) -> str:
        return self._model(0, 0)

    def first_models(self) -> dict[int, str]:
        """One file of model states for each slice, in order."""
        first: dict[int, str] = {}
        for (part, _), name in sorted(self.models.items()):
            first.setdefault(part, name)
        return first

    def needs(self, records: Mapping[int, Record], world: int = 0) -> Needs:
        """`records` are by slice. Where they do not say, the names and `world` do."""
        record = next(iter(records.values()), Record())
        precisions = {bf16 for bf16, _, _ in self.shards}
        bf16 = precisions.pop() if len(precisions) == 1 else bool(record.bf16)
        seen = [*self.models, *(key[1:] for key in self.shards if key[0] == bf16)]
        slices = record.slices or 1 + max((part for part, _ in seen), default=0)
        listed = 1 + max((rank for _, rank in seen), default=0)
        sharded = self.partitioned or bool(record.sharded or (self.shards and not record.optimizer))
        replicas = record.replicas or max(listed, 0 if record.slices else world // slices)
        needs = Needs(replicas, slices, self.partitioned, sharded)
        files = [*islice(self._files(needs, records, bf16), MOST_FILES + 1)]
        needs.files = dict(files)
        if len(files) > MOST_FILES or needs.world > MOST_FILES:
            return Needs(1, 1, self.partitioned, sharded, too_many=True)
        # DeepSpeed counts these files, and refuses a number that is not the recorded one.
        needs.in_the_way = next(
            (name for (part, _), name in sorted(self.models.items()) if part >= slices), None
        )
        if sharded:
            needs.optimizer = bool(self.shards)
            if self.models and not self.partitioned:
                needs.model_role, needs.shard_role = "weights", "resume"
        elif self.experts:
            needs.optimizer = bool(self.expert_ranks)
        elif record.slices:  # it was read
            needs.optimizer = record.optimizer
        return needs

    def _model(self, part: int, rank: int) -> str:
        owner = f"zero_pp_rank_{rank}_" if self.partitioned else ""
        return f"{owner}mp_rank_{part:02}_model_states.pt"

    def _files(
        self, needs: Needs, records: Mapping[int, Record], bf16: bool
    ) -> Iterator[tuple[str, int | None]]:
        if needs.world > MOST_FILES:
            return
        slices, ranks = range(needs.slices), range(needs.replicas)
        for part, rank in product(slices, ranks if self.partitioned else [0]):
            yield self._model(part, rank), rank if self.partitioned else None
        yield from ((name, None) for name in self._layer_files(records))
        experts = self._expert_counts(records, needs.slices)
        dealt = self._dealt(needs.slices)
        for (layer, part), count in experts.items():
            for expert in range(count):
                holder = dealt.get((layer, expert), expert % needs.slices) if dealt else part
                yield f"{layer}expert_{expert}_mp_rank_{holder:02}_model_states.pt", None
        if needs.sharded:
            for part, rank in product(slices, ranks):
                usual = f"{'bf16_' * bf16}zero_pp_rank_{rank}_mp_rank_{part:02}_optim_states.pt"
                yield self.shards.get((bf16, part, rank), usual), rank
        elif experts:
            for rank in range(max(self.expert_ranks, needs.slices if dealt else 1)):
                for part in [rank % needs.slices] if dealt else slices:
                    yield f"expp_rank_{rank}_mp_rank_{part:02}_optim_states.pt", None

    def _dealt(self, slices: int) -> dict[tuple[str, int], int]:
        """Each expert's slice, where the slices hold whole experts and not a part of every one."""
        whole = {key: min(parts) for key, parts in self._holders.items() if len(parts) == 1}
        dealt = len(whole) == len(self._holders) and len({*whole.values()}) == slices > 1
        return whole if dealt else {}

    def _layer_files(self, records: Mapping[int, Record]) -> Iterator[str]:
        """A layer that is a plain function has no file, so a gap proves nothing."""
        layers = {*self.layers}.union(*(record.layers for record in records.values()))
        if not layers and any(record.pipeline for record in records.values()):
            yield "layer_*-model_states.pt"
        suffixes = sorted(set[str]().union(*self.layers.values())) or [""]
        for layer, suffix in product(sorted(layers), suffixes):
            yield f"layer_{layer:02}{suffix}-model_states.pt"

    def _expert_counts(
        self, records: Mapping[int, Record], slices: int
    ) -> dict[tuple[str, int], int]:
        told = {part: r.experts for part, r in records.items() if r.experts and part < slices}
        if self.partitioned and not self.experts:  # they are in the optimizer's files
            return {}
        counts = {
            key: n for key, n in self.experts.items() if key[1] < slices and key[1] not in told
        }
        for part, numbers in told.items():
            counts |= {(f"layer_{layer}_", part): n for layer, n in enumerate(numbers)}
        return counts
