"""Read what a strip must know of a save: what can go, and whether the weights can do without."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ckptctl import text
from ckptctl.containers import pickles, safetensors, torch_files
from ckptctl.containers.reading import Damage, json_object
from ckptctl.errors import in_memory
from ckptctl.formats import registry
from ckptctl.model import Checkpoint, Depth, File, Save
from ckptctl.retention import stripping
from ckptctl.scan import checks
from ckptctl.scan.load import Scan
from ckptctl.session import Session
from ckptctl.storage import Archived, Missing, Storage

_HALF = {"bfloat16", "float16", "BF16", "F16"}
_FULL = {"float32", "F32"}


def files(storage: Storage, format: str, save: Save) -> list[File]:
    """In the order in which they go."""
    state = stripping.with_role(save, "resume")
    spared = {*registry.get(format).with_weights(storage, save, state)}

    def order(file: File) -> tuple[bool, bool, str]:
        # Without its optimizer a trainer fails, where without its RNG state it would go on.
        return describes_others(file), not stripping.is_optimizer(save, file), file.path

    return sorted({*state} - spared, key=order)


def describes_others(file: File) -> bool:
    """It may be all that shows the files beside it to hold no weights, so it goes last."""
    return file.path.endswith(".metadata")


def checked(session: Session, storage: Storage, scan: Scan, saves: Sequence[Save]) -> Scan:
    """With the headers of these saves read, and under `--check data` their weights' bytes."""
    scan = checks.indexes(storage, scan, [save for save in saves if save.path not in scan.results])
    if session.options.depth is not Depth.data:
        return scan
    from ckptctl.scan import data

    paths, observer = {save.path for save in saves}, session.observer
    whole = [save for save in checks.whole_saves(scan.run) if save.path in paths and save.whole]
    if not whole:
        return scan
    observer.start(f"Verifying {scan.run.path}", sum(s.checked_bytes for s in whole), "B")
    return data.verify(storage, scan, whole, session.workers(storage.remote), observer.advance)


def loses_fp32(storage: Storage, scan: Scan, whole: Checkpoint, going: Checkpoint) -> bool:
    """Whether the optimizer's files are the only ones with the weights in full precision."""
    reader = registry.get(scan.run.format)
    if not any(reader.has_master_weights(f.path) for save in going.saves for f in save.files):
        return False
    save = whole.saves[0]
    models = [*stripping.with_role(save, "weights"), *stripping.with_role(save, "mixed")]
    models = [file for file in models if not file.path.endswith(".json")]
    return not models or not _is_fp32(storage, max(models, key=lambda file: file.size))


def _is_fp32(storage: Storage, file: File) -> bool:
    """False where it cannot be told. Buffers and norms may be fp32 in any model."""
    with suppress(Damage, Archived, Missing), in_memory(file.path):
        if text.name(file.path).endswith(".safetensors"):
            header = safetensors.check(storage, file)
            entries = json_object(header.raw)
            kinds = {entries[name]["dtype"] for name in header.tensors}
        else:
            kinds = {one.dtype for one in pickles.tensors(torch_files.read(storage, file).value)}
        return bool(kinds & _FULL) and not kinds & _HALF
    return False
