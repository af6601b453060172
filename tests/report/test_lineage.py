"""The lineage graph and provenance on the page."""

import shutil

import pytest

from ckptctl.api import lineage
from ckptctl.api.report import report
from ckptctl.lineage.graph import Edge, Lineage, Node
from ckptctl.retention.policy import Policy
from ckptctl.views.html import family
from tests.report import runs
from tests.support import FIXTURES, copy_run


def section(page, name):
    return page.locator("section").filter(has=page.get_by_role("heading", name=name, exact=True))


def drawn(edges, run="/a"):
    nodes = {path: Node(path) for edge in edges for path in (edge.parent, edge.child)}
    up = tuple(edge for edge in edges if edge.child == run)
    down = tuple(edge for edge in edges if edge.child != run)
    return family.draw(Lineage(run, None, up, down, nodes, {}, "index"))


def outline(branches):
    return [(branch.path, *outline(branch.children)) for branch in branches]


@pytest.mark.parametrize("name", ["a-copy", "z-copy"])
def test_both_ends_show_an_edge_whichever_is_scanned_first(visit, tmp_path, name):
    top = tmp_path / "runs"
    shutil.copytree(FIXTURES / "tf-runs/multi-shard", top / "base")
    (top / name).mkdir()
    for file in (top / "base").glob("*-1000.*"):
        shutil.copy(file, top / name)
    report(top, tmp_path / "report.html", Policy(keep_last=1))
    page = visit(tmp_path / "report.html")
    page.click(".healthy > summary")
    for own in ("base", name):
        tree = section(page, own).locator(".tree")
        assert tree.locator(".node > :first-child").all_inner_texts() == ["base", name]
        assert "from step 1000: same content" in tree.inner_text()
    assert name in section(page, "base").locator(".reasons").inner_text()
    section(page, name).locator(".tree a").click()
    assert page.inner_text(":target h2") == "base"


def test_links_attempts_and_provenance_are_shown_as_text(visit, tmp_path):
    child = copy_run("rollback", tmp_path)
    parent = shutil.copytree(FIXTURES / "tf-runs/multi-shard", tmp_path / runs.HOSTILE[0])
    lineage.link(child, parent, 1000)
    (tmp_path / "manifest.txt").write_text(f"note={runs.HOSTILE[2]}\nhf_token=hf_{'a' * 34}\n")
    lineage.attach(child, tmp_path / "manifest.txt")
    report(child, tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    assert runs.HOSTILE[0] in page.inner_text(".tree")
    assert "from step 1000: declared" in page.inner_text(".tree")
    assert "lost 2,000 steps" in page.inner_text(".attempts")
    assert runs.HOSTILE[2] in page.inner_text("dl")
    assert "a" * 34 not in page.content() and page.locator("img, script").count() == 0


def test_a_ring_of_guesses_ends():
    ring = [Edge("/a", "/b", 1, "content", True), Edge("/b", "/a", 2, "content", True)]
    assert outline(drawn(ring).roots) == [("/b", ("/a", ("/b",)))]


def test_a_run_with_two_parents_is_opened_once():
    edges = [Edge(*ends, 1, "declared") for ends in (("/p", "/a"), ("/q", "/a"), ("/a", "/c"))]
    assert outline(drawn(edges).roots) == [("/p", ("/a", ("/c",))), ("/q", ("/a",))]


def test_a_sweep_is_cut_short_and_says_so():
    result = drawn([Edge("/a", f"/trial{n}", 1, "declared") for n in range(500)])
    assert len(result.roots[0].children) + result.more_links == 500
    assert result.more_links > 400
