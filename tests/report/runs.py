"""Runs of any shape, made of one real save."""

import os
import random
import shutil

from ckptctl.model import Checkpoint, File, Problem, Run, Save, Series
from tests.support import FIXTURES, copy_run

DATA = ".data-00000-of-00001"
EPOCH = 1_724_000_000.0
_SAVE = FIXTURES / "tf-runs/electra-4rank/checkpoints/ckpt-500"

HOSTILE = [
    "<img src=x onerror=alert(1)>",
    'it\'s "quoted" \\ {{ 7*7 }} &amp;',
    "</script><script>alert(1)</script>",
    "[bold]red[/bold] :smile:",
    "=1+1",
    "a;=2+2,@SUM(A1)",
    "\x1b[31mred\x1b]0;title\x07\x9b2J",
    "two\nlines\r\u202egnp",
    os.fsdecode(b"latin-\xe9"),
]


def write_series(directory, saves, name="ckpt"):
    """`saves` holds each step with its seconds since EPOCH, in save order."""
    directory.mkdir(parents=True, exist_ok=True)
    for step, _ in saves:
        for suffix in (".index", DATA):
            shutil.copyfile(f"{_SAVE}{suffix}", directory / f"{name}-{step}{suffix}")
    spelled = "".join(f"\\{byte:03o}" for byte in os.fsencode(name))
    lines = [f'model_checkpoint_path: "{spelled}-{saves[-1][0]}"']
    lines += [f'all_model_checkpoint_paths: "{spelled}-{step}"' for step, _ in saves]
    lines += [f"all_model_checkpoint_timestamps: {EPOCH + time}" for _, time in saves]
    (directory / "checkpoint").write_text("\n".join(lines) + "\n")
    return directory


def steady(count, every=500):
    return [(n * every, float(n * every)) for n in range(1, count + 1)]


def damaged(target):
    """Four ranks. Rank 1 has 6000 cut and rank 3 lacks the index of 5500: 5000 is the latest."""
    run = copy_run("electra-4rank", target)
    os.truncate(run / f"iter_ckpt_rank_01/iter_ckpt_rank_01-6000{DATA}", 3)
    (run / "iter_ckpt_rank_03/iter_ckpt_rank_03-5500.index").unlink()
    return run


def scattered(ranks, saves, share):
    """A model, with no files behind it, in which `share` of the cells are damaged at random."""
    noise = random.Random(1)
    checkpoints = []
    for step, time in steady(saves):
        own = []
        for rank in range(ranks):
            path = f"/runs/big/rank_{rank}/ckpt-{step}"
            fate = noise.randrange(3) if noise.random() < share and step != 500 else None
            save = Save(path, rank, rank, step, (File(f"{path}.index", 1000, 0, ""),))
            save = save._replace(timestamp=EPOCH + time + (40 if rank // 8 == 3 else 0))
            if fate == 0:
                own.append(save._replace(problem=Problem(f"ckpt-{step}.index is empty")))
            elif fate == 1:
                own.append(save._replace(presence="pruned", files=()))
            elif fate is None:
                own.append(save)
        checkpoints.append(Checkpoint(step, tuple(own), len(own) == ranks, time=EPOCH + time))
    series = tuple(Series(f"/runs/big/rank_{rank}", rank) for rank in range(ranks))
    return Run("/runs/big", "tensorflow", series, tuple(checkpoints), tuple(range(ranks)))
