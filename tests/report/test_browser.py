"""The page as Chromium shows it."""

import os
import shutil
from itertools import combinations

import pytest

from ckptctl import text
from ckptctl.api.du import du
from ckptctl.api.report import report
from ckptctl.retention.policy import Policy
from tests.report import runs
from tests.support import FIXTURES, copy_run

STALLS = ["stall 22.3 h at 190000", "stall 184 s at 252500", "stall 36.1 min at 274000"]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "report.html"


@pytest.fixture
def folder(tmp_path):
    top = tmp_path / "runs"
    runs.damaged(top)
    copy_run("rollback", top)
    shutil.copytree(FIXTURES / "rank-02", top / "rank-02-copy")
    for name in ("hf-2rank", "dcp-2rank", "verl-ppo"):
        shutil.copytree(FIXTURES / "torch-runs" / name, top / name)
    return top


def texts(page, selector):
    return [" ".join(found.split()) for found in page.locator(selector).all_text_contents()]


def state_at(page, row, column):
    """The state that is painted in the middle of one cell of the first map."""
    script = """(svg, [x, y]) => [...svg.children]
        .filter(path => path.isPointInStroke(new DOMPoint(x + .5, y + .5)))
        .map(path => path.getAttribute("class")).join()"""
    return page.locator(".cells svg").first.evaluate(script, [column, row])


@pytest.mark.parametrize("check", ["state", "index"])
def test_the_sample_shows_its_stalls_and_its_off_cadence_save(visit, out, check):
    report(FIXTURES / "rank-02", out, check=check)
    page = visit(out)
    assert sorted(texts(page, ".wide .labels text")) == sorted([*STALLS, "off-cadence 252450"])
    assert page.locator(".wide .event.stall").count() == 3
    assert "3 stalls took 23.0 h" in page.inner_text("main")
    if check == "state":
        assert "Resume from step 274000" in page.inner_text(".resume")
        assert page.inner_text(".marker") == "resume 274000"
    else:  # the sample is a state file alone
        assert "Nothing to resume from" in page.inner_text(".resume")
        assert "would try to load iter_ckpt_rank_02-274000" in page.inner_text(".resume")
        assert page.locator(".marker").count() == 0


def test_a_long_stall_does_not_flatten_a_small_drift(visit, out, tmp_path):
    saves, clock = [], 0.0
    for n in range(1, 61):
        clock += 500 * (140 if n == 10 else 1.12 if n > 30 else 1)
        saves.append((500 * n, clock))
    report(runs.write_series(tmp_path / "run", saves), out)
    page = visit(out)
    assert sorted(texts(page, ".wide .labels text")) == ["drift +12%", "stall 19.3 h at 5000"]
    assert page.locator(".wide .series path").evaluate("line => line.getBBox().height") > 10


def test_a_damaged_run_shows_where_and_what_to_do(visit, out, tmp_path):
    run = runs.damaged(tmp_path)
    report(run, out, Policy(keep_last=2))
    page = visit(out)
    assert texts(page, ".names div div")[:5] == ["shared", *(f"rank {n}" for n in range(4))]
    painted = {(r, c): state_at(page, r, c) for r in range(5) for c in (10, 11, 12)}
    assert {cell: s for cell, s in painted.items() if s != "whole"} == {
        (2, 12): "broken",
        (4, 11): "broken",
    }
    marker = page.locator(".marker").bounding_box()
    column = page.locator('.tips i[title="step 5000: whole"]').bounding_box()
    assert marker["x"] == pytest.approx(column["x"], abs=2)
    assert page.inner_text(".marker") == "resume 5000"
    assert f"ckptctl repair {run}" in texts(page, "pre")
    assert f"ckptctl prune {run} --keep-last 2" in texts(page, "pre")


def test_a_folder_opens_with_its_worst_runs_and_links_to_each(visit, out, folder):
    report(folder, out, Policy(keep_last=1))
    page = visit(out)
    names = texts(page, ".runs tbody th")
    assert names[:3] == ["rank-02-copy", "electra-4rank/checkpoints", "rollback/checkpoints"]
    assert names == texts(page, "h2") and len(names) == 6
    assert texts(page, "h1 span")[1] == "2 of 6 runs need attention"
    assert texts(page, ".runs tbody td[data-name='Prune frees']")[0] == "refused"
    assert not page.locator("h2:text('verl-ppo')").is_visible()  # healthy, so folded away
    page.click(".runs >> text=verl-ppo")
    page.locator(":target h2").wait_for()
    assert "Lineage" not in texts(page, ":target h3")
    assert page.inner_text(":target h2") == "verl-ppo"


def test_the_page_opens_with_capacity_and_its_table_sorts_and_filters(visit, out, folder):
    shutil.copytree(folder / "hf-2rank", folder / "hf-copy")
    for path in (folder / "verl-ppo").rglob("*"):
        os.utime(path, (runs.EPOCH,) * 2)
    (folder / "foreign.onnx").write_bytes(b"x" * 5000)
    report(folder, out)
    page, usage = visit(out), du(folder)

    def shown():
        return texts(page, ".runs tbody tr:not([hidden]) th")

    assert texts(page, "h1 .total") == [f"{text.size(usage.bytes)} of storage"]
    assert "5.0 kB in saves that are not read" in texts(page, ".tiles a")
    assert {saving.command for saving in usage.savings} == {*texts(page, ".savings pre")}
    assert "same as hf-2rank" in page.inner_text("#unused")
    page.click("th >> text=Size")
    sizes = {run.path.removeprefix(f"{folder}/"): run.bytes for run in usage.runs}
    assert [sizes[name] for name in shown()] == sorted(sizes.values(), reverse=True)
    page.click("th >> text=Size")
    assert [sizes[name] for name in shown()] == sorted(sizes.values())
    page.fill("input", "HUGGING copy")
    assert shown() == ["hf-copy"]
    assert page.inner_text("output") == f"1 of 7 runs, {text.size(sizes['hf-copy'])}"
    page.fill("input", "")
    page.select_option("#only", "idle")
    assert "verl-ppo" in shown() and len(shown()) == sum(run.idle for run in usage.runs)
    plain = visit(out, java_script_enabled=False)
    assert plain.locator(".runs").is_visible() and not plain.locator("input").is_visible()


@pytest.mark.parametrize("width", [340, 700, 780, 1100])
def test_nothing_overflows_or_overlaps(visit, out, folder, width):
    runs.write_series(folder / ("long" * 40), runs.steady(3))
    report(folder, out, Policy(keep_last=1))
    page = visit(out, width)
    page.click(".healthy > summary")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    groups = page.evaluate(
        """[...document.querySelectorAll(".ticks, .labels, .axis.x")].map(group =>
            [...group.querySelectorAll("span, text")].map(label => label.getBoundingClientRect())
            .filter(box => box.width).map(box => [box.left, box.right, box.top, box.bottom]))"""
    )
    assert sum(map(len, groups)) > 30
    for boxes in groups:
        assert all(box[0] >= 0 and box[1] <= width for box in boxes)
        for a, b in combinations(boxes, 2):
            assert a[1] <= b[0] or b[1] <= a[0] or a[3] <= b[2] + 1 or b[3] <= a[2] + 1


def test_dark_follows_the_system_and_paper_stays_light(visit, out, folder):
    report(folder, out)
    page = visit(out, color_scheme="dark")

    def ink():
        return int(page.evaluate("getComputedStyle(document.body).color")[4:].split(",")[0])

    assert ink() > 200
    page.emulate_media(media="print")
    assert ink() < 60
    assert page.locator(".speed .wide").first.is_visible()


def test_hostile_names_stay_text(visit, out, tmp_path):
    for number, name in enumerate(runs.HOSTILE):
        run = runs.write_series(tmp_path / "runs" / name, runs.steady(4))
        (run / "ckpt-2000.index").write_bytes(b"")  # so that findings and commands name it too
        saves = runs.write_series(
            tmp_path / f"runs/z{number}", runs.steady(4), name.replace("/", "")
        )
        next(saves.glob("*-2000.index")).write_bytes(b"")
    report(tmp_path / "runs", out, Policy(keep_last=1))
    page = visit(out)
    assert page.locator("img, script, iframe, [onerror]").count() == 1  # its own script
    assert set(texts(page, "h2")) >= {text.printable(name) for name in runs.HOSTILE}
    assert not set(out.read_text()) & set("\x1b\x07\x9b\r\u202e")
