"""One directory to its series: the state file's list joined with the files on disk."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from posixpath import basename

from ckptctl import text
from ckptctl.errors import StorageError, in_memory
from ckptctl.formats.base import Options
from ckptctl.formats.naming.steps import Reading, read_steps
from ckptctl.formats.tensorflow import names, ownership, state
from ckptctl.formats.tensorflow.contents import Contents, roles
from ckptctl.formats.tensorflow.drafts import Item, SeriesDraft, StateFile
from ckptctl.formats.tensorflow.entries import Place, on_same_storage, resolve
from ckptctl.model import Cut, Depth, Save
from ckptctl.storage import Archived, Listing, Missing, Tree, is_denied

LAST_TIMESTAMP = 1e11  # the year 5138; larger values are not seconds
_OTHER_STATE_BYTES = 1 << 20


def read_state(tree: Tree, path: str) -> StateFile:
    file = tree.stat(path)
    if file is None:
        return StateFile(path, None, None)
    if file.size > state.LIMIT:
        fault = f"is {text.size(file.size)}, past the limit of 64 MiB for a state file"
        hint = "If it is not a TensorFlow state file, rename it."
        return StateFile(path, None, state.Parsed(None, fault, hint), over_limit=True)
    with in_memory(path):
        data = tree.storage.read(path)
        return StateFile(path, data, state.parse(data))


def timestamps(parsed: state.Parsed) -> list[float | None]:
    """One for each listed path, paired from the start as a manager pairs them."""
    assert parsed.state is not None
    given, wanted = parsed.state.timestamps, len(parsed.state.paths)
    times: list[float | None] = [t if 0 < t < LAST_TIMESTAMP else None for t in given[:wanted]]
    if parsed.cut and times and not parsed.state.last_preserved and len(given) <= wanted:
        times[-1] = None  # the cut may have taken its last digits
    return times + [None] * (wanted - len(times))


class _Reader:
    def __init__(self, tree: Tree, listing: Listing, ledger: StateFile) -> None:
        self.tree, self.here = tree, listing.path
        self.own = Contents(listing, basename(ledger.path))
        self._others = {self.here: self.own}

    def contents(self, directory: str) -> Contents:
        if directory not in self._others:
            reachable = on_same_storage(self.here, directory)
            listing = self.tree.list(directory) if reachable else Listing(directory, {})
            self._others[directory] = Contents(listing)
        return self._others[directory]

    def has(self, directory: str, name: str) -> bool:
        return self.contents(directory).has(name)

    def other_pointers(self, ledger: StateFile) -> dict[str, str]:
        """A Saver may keep a second state file here, whose pointer is needed too."""
        held = {}
        files = self.own.listing.files
        for name in files:
            path = f"{self.here}/{name}"
            if path == ledger.path or name.rpartition(".")[0] in self.own.bundles:
                continue
            if names.is_temporary(name) or name.endswith(".ckptctl-tmp"):
                continue
            try:
                small = files[name].size <= _OTHER_STATE_BYTES
                data = self.tree.storage.read(path) if small else b""
            except StorageError as error:
                if names.STATE in name or not (is_denied(error) or isinstance(error, Archived)):
                    raise
                continue  # someone's private or old notes
            if data:
                likely = b"model_checkpoint_path" in data[:4096].replace(b"\0", b"")
                other = state.parse(data).state if likely else None
                if other and other.pointer:
                    target = basename(other.pointer.replace("\\", "/"))
                    held[f"{self.here}/{target}"] = f"the state file {name} points at it"
        return held


def read_tracks(
    tree: Tree,
    listing: Listing,
    ledger: StateFile,
    rank: int | None,
    first: int,
    options: Options,
    cut: Mapping[str, Cut],
) -> list[SeriesDraft]:
    """The series of one directory, numbered from `first`: one, or one per rank prefix."""
    here, shallow = listing.path, options.depth is Depth.state
    reader = _Reader(tree, listing, ledger)
    parsed = ledger.parsed
    content = parsed.state if parsed and parsed.state else state.State()
    entries = [*content.paths, content.pointer] if content.pointer else list(content.paths)
    places = resolve(tree.storage, here, entries, reader.has)
    ledger = StateFile(ledger.path, ledger.data, parsed, tuple(places), ledger.over_limit)
    times = [*timestamps(parsed), None] if parsed and parsed.state else []

    listed: dict[str, tuple[Place, str | None, float | None]] = {}
    for position, place in enumerate(places):
        path = f"{place.directory}/{place.name}"
        if path in listed:
            if position == len(content.paths):
                continue
            del listed[path]  # listed twice: the later place is when it was saved
        listed[path] = (place, entries[position], times[position])
    pointer = f"{places[-1].directory}/{places[-1].name}" if content.pointer else None
    found = dict(listed)
    on_disk = reader.own.bundles
    unlisted = [
        name
        for name in on_disk
        if f"{here}/{name}" not in listed
        and ownership.is_save(tree.storage, listing, name, on_disk[name])
    ]
    for name in sorted(unlisted, key=text.natural):
        found[f"{here}/{name}"] = (Place(here, name), None, None)

    labels = [place.name for place, _, _ in found.values()]
    if "?" in "".join(labels):
        labels = [m[1] if (m := names.V1_SHARDED.fullmatch(x)) else x for x in labels]
    steps = dict(zip(found, read_steps(labels, options.step_pattern), strict=True))
    opt_in = _opt_in(labels, [*steps.values()], options)
    held = reader.other_pointers(ledger) if options.for_prune else {}
    own = found.items() if rank is None else ()  # a rank's directory holds no other rank
    stems = {steps[path][0] for path, row in own if row[0].directory == here}
    ranks = _prefix_ranks(stems, options)
    writers = sorted({ranks.get(stem) for stem in stems}, key=lambda r: -1 if r is None else r)

    tracks: list[SeriesDraft] = []
    for writer in writers if ranks else [rank]:
        mine = [p for p in found if ranks.get(steps[p][0]) == writer] if ranks else list(found)
        track = SeriesDraft(here, writer, ledger, origin=content.last_preserved or None)
        track.other_pointers = tuple(held)
        # A state file that ranks share is the last writer's alone.
        track.has_list = ledger.usable and (not ranks or pointer in mine)
        for path in mine:
            place, entry, time = found[path]
            stem, step = steps[path]
            ordered = track.has_list and entry is not None
            is_listed = ordered or not track.has_list
            if shallow and not is_listed:
                continue
            outside = place.directory != here
            there = reader.contents(place.directory) if outside and not shallow else reader.own
            files, kinds, problem = ((), (), None) if shallow else there.judge(place.name)
            save = Save(
                path, first + len(tracks), writer, step, files, entry, time, is_listed,
                "present", problem, outside, held.get(path), roles=kinds, opt_in=opt_in,
            )  # fmt: skip
            if options.for_prune and "side" in kinds:
                save = _without_foreign_graph(tree, save)
            item = Item(save, f"{place.directory}/{stem}" if outside else stem, step, time, ordered)
            track.items.append(item)
            if path == pointer:
                track.pointer = item
        if track.has_list:
            _follow_pointer(track, len(listed) > len(set(places[: len(content.paths)])))
            _mark_swept(track)
        if cut:
            _mark_cut(track, cut)
        tracks.append(track)
    return tracks


def _opt_in(labels: Sequence[str], steps: list[Reading], options: Options) -> str | None:
    """A step that the first release did not see can change what goes of any save beside it."""
    if not options.for_prune or all(map(names.is_numbered, labels)):
        return None
    return None if steps == read_steps(labels, options.step_pattern, habits=False) else "tensorflow"


def _without_foreign_graph(tree: Tree, save: Save) -> Save:
    meta = save.files[save.roles.index("side")]
    if ownership.is_graph(tree.storage, meta.path):
        return save
    own = tuple(file for file in save.files if file is not meta)
    return save._replace(files=own, roles=roles(own), user_files=(meta,))


def _prefix_ranks(stems: set[str], options: Options) -> dict[str, int]:
    named = {s: rank[1] for s in stems if (rank := names.rank_of(s, options.rank_pattern))}
    if len(stems) > 1 and named and (options.rank_pattern or names.look_like_ranks(named.values())):
        return named
    return {}


def _follow_pointer(track: SeriesDraft, unlisted_pointer: bool) -> None:
    pointer = track.pointer
    if pointer is None:
        return
    items = track.items
    if unlisted_pointer and pointer.step is not None:
        items.remove(pointer)
        kin = [
            (position, item.step)
            for position, item in enumerate(items)
            if item.ordered and item.stem == pointer.stem and item.step is not None
        ]
        lower = [position + 1 for position, step in kin if step <= pointer.step]
        last = sum(item.ordered for item in items)
        items.insert(lower[-1] if lower else kin[0][0] if kin else last, pointer)
    for item in items[items.index(pointer) + 1 :]:
        if item.ordered:
            item.barred = "is newer than the state file's pointer, which was set back"


def _mark_swept(track: SeriesDraft) -> None:
    listed = [item for item in track.items if item.ordered]
    first = next((i for i, item in enumerate(listed) if item.save.files), 0)
    for item in listed[:first]:
        if item is not track.pointer:
            item.save = item.save._replace(presence="swept", problem=None)


def _mark_cut(track: SeriesDraft, cut: Mapping[str, Cut]) -> None:
    for item in track.items:
        if (record := cut.get(item.save.path)) and not item.ordered:
            item.cut_after, item.time = record.target, record.timestamp
            item.save = item.save._replace(timestamp=record.timestamp)


def require(listing: Listing, ledger: StateFile) -> None:
    """A state file that the listing showed and that is gone now means a second look."""
    if ledger.parsed is None and basename(ledger.path) in listing.files:
        raise Missing(f"{ledger.path} vanished while it was read. Run the command again.")
