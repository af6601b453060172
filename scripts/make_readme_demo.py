"""Put real `du` and `audit` output in the README, and a picture of the report in docs/.

    python scripts/make_readme_demo.py

The share is made up: real trainers' saves from fixtures/, copied under new steps and times, with
some files grown by holes that take no space, and one run damaged. Its owners and its free
space are made up too. The picture needs Playwright, and Chromium on PATH.
"""

import argparse
import json
import os
import random
import shutil
import struct
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "fixtures/tf-runs/electra-4rank/checkpoints"
RUN = "runs/electra"
TRAINED = ROOT / "fixtures/torch-runs/hf-1rank"
GB, DAY = 10**9, 86400
DATA = ".data-00000-of-00001"
# Only root can give files away, so here each belongs to the user whose directory it is in.
WITH_OWNERS = """
from ckptctl.cli import main
from ckptctl.storage import LocalStorage, sizes

def whose(path):
    return next((name for name in ("ana", "ben", "chloe") if f"/{name}/" in f"{path}/"), "dev")

def directory(self, path, real=sizes.Sizes.directory):
    files, inner = real(self, path)
    return [(*file[:3], whose(path), file[4]) for file in files], inner

sizes.Sizes.directory, sizes.user_name, sizes.owner = directory, str, lambda _, path: whose(path)
LocalStorage.free_bytes = lambda *_: 350 * 10**9
main()
"""
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
]


def build_run(run: Path, now: float) -> None:
    """Four ranks; preempted once, slower from step 8000, and killed during its last save."""
    noise = random.Random(0)
    steps = sorted([*range(500, 12001, 500), 3450])
    times, clock = {}, 0.0
    for before, step in zip([0, *steps], steps, strict=False):
        clock += (step - before) * (1.14 if step <= 8000 else 1.4) * noise.uniform(0.99, 1.01)
        times[step] = clock = clock + (9000 if step == 3500 else 0)
    for rank in (None, 0, 1, 2, 3):
        name = "ckpt" if rank is None else f"iter_ckpt_rank_{rank:02}"
        below = "" if rank is None else name
        (run / below).mkdir(parents=True)
        own = steps[:-1] if rank == 3 else steps
        for step in own:
            for suffix in (".index", DATA):
                source = SOURCE / below / f"{name}-500{suffix}"
                shutil.copyfile(source, run / below / f"{name}-{step}{suffix}")
        shift = now - 2 * 3600 - clock + (24 if rank == 2 else 0)
        lines = [f'model_checkpoint_path: "{name}-{own[-1]}"']
        lines += [f'all_model_checkpoint_paths: "{name}-{step}"' for step in own]
        lines += [f"all_model_checkpoint_timestamps: {times[step] + shift:.6f}" for step in own]
        (run / below / "checkpoint").write_text("\n".join(lines) + "\n")
    os.truncate(run / "iter_ckpt_rank_01" / f"iter_ckpt_rank_01-11500{DATA}", 10)


def write_weights(path: Path, size: int, seed: str) -> None:
    """One tensor, of which only the first bytes take space."""
    tensor = {"dtype": "BF16", "shape": [size // 2], "data_offsets": [0, size]}
    header = json.dumps({"weight": tensor}).encode()
    noise = random.Random(seed)
    values = b"".join(struct.pack("<f", noise.gauss(0, 0.02))[2:] for _ in range(512))
    path.write_bytes(struct.pack("<Q", len(header)) + header + values)
    os.truncate(path, 8 + len(header) + size)


def write_optimizer(path: Path, source: Path, size: int) -> None:
    """A real torch.save file, with a hole before its last member."""
    with zipfile.ZipFile(source) as real, zipfile.ZipFile(path, "w") as grown:
        *members, last = real.infolist()
        for member in members:
            grown.writestr(member.filename, real.read(member))
        grown.start_dir += size
        grown.writestr(last.filename, real.read(last))


def build_trainer_run(run: Path, saves: int, weights: float, ended: float, seed: str) -> None:
    source = max(TRAINED.glob("checkpoint-*"))
    state = json.loads((source / "trainer_state.json").read_text())
    for number in range(1, saves + 1):
        save, step = run / f"checkpoint-{1000 * number}", 1000 * number
        shutil.copytree(source, save)
        own = {**state, "global_step": step, "save_steps": 1000, "log_history": []}
        (save / "trainer_state.json").write_text(json.dumps({**own, "max_steps": 1000 * saves}))
        write_weights(save / "model.safetensors", int(weights * GB), f"{seed} {step}")
        write_optimizer(save / "optimizer.pt", source / "optimizer.pt", int(4 * weights * GB))
        for file in save.iterdir():
            os.utime(file, (ended - 3 * 3600 * (saves - number),) * 2)


def build_share(top: Path, now: float) -> None:
    for name, saves, weights, days in (
        ("ana/sft-7b", 14, 14, 2),
        ("ben/pretrain-3b", 22, 6, 143),
        ("ana/dpo-7b", 5, 14, 19),
        ("chloe/reward-1b", 12, 2.4, 48),
    ):
        build_trainer_run(top / name, saves, weights, now - days * DAY - 60, name)
    (top / "datasets").mkdir()
    with open(top / "datasets/train.jsonl", "wb") as stream:
        stream.truncate(120 * GB)
    os.utime(top / "datasets/train.jsonl", (now - 400 * DAY,) * 2)


def ckptctl(directory: Path, *args: str, code: int = 0) -> str:
    env = {**os.environ, "CKPTCTL_DB": str(directory / "index.db"), "PYTHONIOENCODING": "utf-8"}
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        env.pop(name, None)
    command = [sys.executable, "-c", WITH_OWNERS, *args]
    done = subprocess.run(command, cwd=directory, env=env, capture_output=True, encoding="utf-8")
    if done.returncode != code:
        sys.exit(f"ckptctl {args[0]} exited {done.returncode}, not {code}:\n{done.stderr}")
    return done.stdout


def splice(readme: Path, command: str, path: str, output: str) -> None:
    opening, closing = f"<!-- {command}:start -->", f"<!-- {command}:end -->"
    lines = readme.read_text(encoding="utf-8").splitlines() if readme.is_file() else []
    if opening not in lines or closing not in lines[lines.index(opening) :]:
        sys.exit(f"{readme} has no place for the output. Add the lines {opening} and {closing}.")
    start = lines.index(opening) + 1
    block = ["```console", f"$ ckptctl {command} {path}", *output.splitlines(), "```"]
    lines[start : lines.index(closing, start)] = block
    readme.write_text("\n".join(lines) + "\n", encoding="utf-8")


def photograph(html: str, picture: Path) -> None:
    """From the top of the page to the end of the table of runs."""
    advice = "Install it, or pass --no-picture."
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        sys.exit(f"The picture needs Playwright. {advice}")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        sys.exit(f"The picture needs Chromium on PATH. {advice}")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1060, "height": 800})
        page.set_content(html)
        table = page.locator("#runs").bounding_box()
        clip = {"x": 0, "y": 0, "width": 1060, "height": table["y"] + table["height"] + 14}
        page.screenshot(path=picture, clip=clip, full_page=True)
        browser.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--readme", type=Path, default=ROOT / "README.md")
    parser.add_argument("--picture", type=Path, default=ROOT / "docs/report.png")
    parser.add_argument("--no-picture", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary).resolve()
        build_run(directory / RUN, time.time())
        splice(given.readme, "audit", RUN, ckptctl(directory, "audit", RUN, code=1))
        build_share(directory / "runs", time.time())
        splice(given.readme, "du", "runs", ckptctl(directory, "du", "runs"))
        if not given.no_picture:
            ckptctl(directory, "report", "runs", "-o", "report.html")
            html = (directory / "report.html").read_text(encoding="utf-8")
            # The page names runs in full; the scratch directory is no part of the story.
            photograph(html.replace(f"{directory}/", ""), given.picture)


if __name__ == "__main__":
    main()
