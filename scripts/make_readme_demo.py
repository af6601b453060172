"""Put real `audit` output in the README, and a picture of the report in docs/.

    python scripts/make_readme_demo.py

The run is made up: real TensorFlow saves from fixtures/, copied under new steps and times, and
then damaged. The picture needs Playwright, and Chromium on PATH.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "fixtures/tf-runs/electra-4rank/checkpoints"
RUN = "runs/electra"
START, END = "<!-- audit:start -->", "<!-- audit:end -->"
DATA = ".data-00000-of-00001"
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
        lines += [f"all_model_checkpoint_timestamps: {times[step] + shift}" for step in own]
        (run / below / "checkpoint").write_text("\n".join(lines) + "\n")
    os.truncate(run / "iter_ckpt_rank_01" / f"iter_ckpt_rank_01-11500{DATA}", 10)


def ckptctl(directory: Path, *args: str, code: int = 0) -> str:
    env = {**os.environ, "CKPTCTL_DB": str(directory / "index.db"), "PYTHONIOENCODING": "utf-8"}
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        env.pop(name, None)
    command = [sys.executable, "-m", "ckptctl", *args]
    done = subprocess.run(command, cwd=directory, env=env, capture_output=True, encoding="utf-8")
    if done.returncode != code:
        sys.exit(f"ckptctl {args[0]} exited {done.returncode}, not {code}:\n{done.stderr}")
    return done.stdout


def splice(readme: Path, output: str) -> None:
    lines = readme.read_text(encoding="utf-8").splitlines() if readme.is_file() else []
    if START not in lines or END not in lines[lines.index(START) :]:
        sys.exit(f"{readme} has no place for the output. Add the lines {START} and {END}.")
    start = lines.index(START) + 1
    block = ["```console", f"$ ckptctl audit {RUN}", *output.splitlines(), "```"]
    lines[start : lines.index(END, start)] = block
    readme.write_text("\n".join(lines) + "\n", encoding="utf-8")


def photograph(html: str, picture: Path) -> None:
    """From the top of the page to the end of the speed chart."""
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
        chart = page.locator(".speed").bounding_box()
        clip = {"x": 0, "y": 0, "width": 1060, "height": chart["y"] + chart["height"] + 18}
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
        splice(given.readme, ckptctl(directory, "audit", RUN, code=1))
        if not given.no_picture:
            ckptctl(directory, "report", RUN, "-o", "report.html", "--keep-last", "3")
            html = (directory / "report.html").read_text(encoding="utf-8")
            # The page names runs in full; the scratch directory is no part of the story.
            photograph(html.replace(f"{directory}/", ""), given.picture)


if __name__ == "__main__":
    main()
