"""A lineage as Graphviz or Mermaid source. Names appear only inside escaped labels."""

from __future__ import annotations

from ckptctl import text
from ckptctl.lineage.graph import Edge, Lineage, Node
from ckptctl.views.lineage_words import evidence, source, summary
from ckptctl.views.terminal.screen import short


def _lines(node: Node) -> list[str]:
    return [text.printable(line) for line in (short(node.path), summary(node)) if line]


def _edges(lineage: Lineage) -> list[Edge]:
    return list(lineage.edges or dict.fromkeys([*lineage.ancestors, *lineage.descendants]))


def _nodes(lineage: Lineage) -> dict[str, Node]:
    return {path: node for path, node in lineage.nodes.items() if node.kind != "folder"}


def _label(lineage: Lineage, edge: Edge) -> str:
    step = source(edge, lineage.nodes[edge.parent])
    return f"{step} ({evidence(edge)})" if step else evidence(edge)


def _quoted(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'


def dot(lineage: Lineage) -> str:
    ids = {path: f"n{number}" for number, path in enumerate(lineage.nodes)}
    lines = ["digraph lineage {", "  rankdir=LR;", "  node [shape=box];"]
    for path, node in _nodes(lineage).items():
        style = ", style=bold" if path == lineage.run else ", style=dashed" if node.absent else ""
        style += ", shape=ellipse" * (node.kind != "run")
        lines.append(f"  {ids[path]} [label={_quoted(*_lines(node))}{style}];")
    for edge in _edges(lineage):
        style = ", style=dashed" * edge.guess + ", color=gray50, fontcolor=gray50" * edge.pruned
        label = _quoted(_label(lineage, edge))
        lines.append(f"  {ids[edge.parent]} -> {ids[edge.child]} [label={label}{style}];")
    return "\n".join([*lines, "}"])


def _entities(line: str) -> str:
    """Mermaid reads HTML, Markdown and directives in a label, so only plain characters stay."""
    plain = (c.isalnum() or c in " /.,-()" for c in line)
    return "".join(c if ok else f"#{ord(c)};" for c, ok in zip(line, plain, strict=True))


def mermaid(lineage: Lineage) -> str:
    ids = {path: f"n{number}" for number, path in enumerate(lineage.nodes)}
    lines = ["flowchart LR"]
    for path, node in _nodes(lineage).items():
        lines.append(f'  {ids[path]}["{"<br/>".join(map(_entities, _lines(node)))}"]')
    for edge in _edges(lineage):
        arrow = "-.->" if edge.guess else "-->"
        label = _entities(_label(lineage, edge))
        lines.append(f'  {ids[edge.parent]} {arrow}|"{label}"| {ids[edge.child]}')
    if lineage.run in _nodes(lineage):
        lines.append(f"  style {ids[lineage.run]} stroke-width:3px")
    return "\n".join(lines)
