"""`audit` and `verify`: the verdict, the map, the findings, the next command."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ckptctl import text
from ckptctl.analysis.findings import ordered
from ckptctl.api.audit import Audit, RunAudit
from ckptctl.model import Finding
from ckptctl.views import words
from ckptctl.views.terminal import maps
from ckptctl.views.terminal.screen import SEVERITY, Piece, Screen, ago

_FINDINGS = 8
_OF_A_KIND = 3
_RUNS = 20
_DETAILED_RUNS = 5


def _mark(errors: int, warnings: int) -> Piece:
    return (
        ("✗", "bold red") if errors else ("!", "bold yellow") if warnings else ("✓", "bold green")
    )


def _counts(run: RunAudit) -> tuple[int, int]:
    return run.count("error"), run.count("warning")


def show_findings(screen: Screen, findings: Sequence[Finding], show_all: bool) -> None:
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.severity, finding.code), []).append(finding)
    each = len(findings) if show_all else _OF_A_KIND
    while not show_all and each > 1 and sum(min(len(g), each) for g in groups.values()) > _FINDINGS:
        each -= 1
    width = max((len(code) for _, code in groups), default=0)
    for (severity, code), group in groups.items():
        head: list[Piece] = [
            (f"  {severity:<8}", SEVERITY[severity]),
            (f"{code:<{width}}  ", "bold"),
        ]
        for finding in group[:each]:
            more = len(group) - each if finding is group[:each][-1] else 0
            screen.item(
                head, finding.message, (f" (+{more:,} more: --all)" if more > 0 else "", "dim")
            )
            head = [" " * (12 + width)]
        hint = group[0].hint
        advice = hint and severity == "error" and not hint.startswith("ckptctl ")
        if hint and (
            show_all or advice or code in ("rollback", "unread", "archived", "missing-base")
        ):
            screen.line(*head, (hint, "cyan"))


def _next(run: RunAudit) -> str | None:
    """A rollback's hint is for accidents only, so it is never put forward."""
    findings = [f for f in run.findings if f.hint.startswith("ckptctl ") and f.code != "rollback"]
    findings.sort(key=lambda f: (f.severity != "error", not f.hint.startswith("ckptctl repair")))
    return findings[0].hint if findings else None


def _is_retired(run: RunAudit) -> bool:
    return not (run.latest or run.count("error")) and any(
        f.code == "archived" for f in run.findings
    )


def _show_run(screen: Screen, run: RunAudit, show_all: bool) -> None:
    latest = run.latest
    verdict = words.verdict(words.checkpoint(latest.step, latest.path) if latest else None)
    verdict = "Archived" if _is_retired(run) else verdict
    when = ago(latest.time, latest.estimated) if latest else ""
    screen.line(
        _mark(*_counts(run)),
        (f" {verdict}", "bold"),
        f"{when and f' (saved {when})'}: {words.problems(*_counts(run))}.",
    )
    facts = words.facts(run.format, run.ranks, run.checkpoints, run.bytes, run.checked, run.live)
    screen.line(f"  {run.path}")
    screen.line((f"  {', '.join(facts)}", "dim"))
    screen.line()
    maps.show(screen, run._overview, show_all)
    if run.findings:
        screen.line()
        show_findings(screen, run.findings, show_all)
    if command := _next(run):
        screen.line()
        screen.next(command)


def show(result: Audit, show_all: bool) -> None:
    screen = Screen()
    if len(result.runs) == 1 and not result.failures:
        run = result.runs[0]
        return _show_run(
            screen,
            replace(run, findings=tuple(ordered([*run.findings, *result._outside]))),
            show_all,
        )
    runs = sorted(
        result.runs, key=lambda r: (not r.count("error"), bool(r.latest), not r.count("warning"))
    )
    bad = [run for run in runs if run.count("error")]
    warned = sum(bool(run.count("warning")) for run in runs[len(bad) :])
    unloadable = sum(bool(model.findings) for model in result.models)
    parts = words.runs_by_verdict(map(_counts, runs), len(result.failures))
    screen.line(
        _mark(len(bad) + len(result.failures) + unloadable, warned + len(result._outside)),
        (f" {text.count(len(runs) + len(result.failures), 'run')}", "bold"),
        f": {', '.join(parts) or 'nothing to audit'}.",
        f" {text.count(unloadable, 'exported adapter')} cannot be loaded." * bool(unloadable),
        (f" {words.checked(runs[0].checked).capitalize()}." if runs else "", "dim"),
    )
    if models := [model.path for model in result.models if model.run is None]:
        screen.line((f"  Exported, and not checked: {text.some(models, 3)}", "dim"))
    if result._outside:
        screen.line()
        show_findings(screen, result._outside, show_all)
    if not runs:
        return
    screen.line()
    rows: list[Sequence[Piece]] = [("", "run", "resume", "saved", "size", "findings")]
    for run in runs if show_all else runs[:_RUNS]:
        codes = dict.fromkeys(f.code for f in run.findings if f.severity != "info")
        when = ago(run.latest.time, run.latest.estimated) if run.latest else ""
        resume = words.step_or_name(run.latest.step, run.latest.path) if run.latest else "none"
        resume = "archived" if _is_retired(run) else resume
        size = "" if run.checked == "state" else text.size(run.bytes)
        rows.append((_mark(*_counts(run)), run.path, resume, when, size, text.some([*codes], 3)))
    screen.table(rows, right=(2, 4))
    if len(rows) <= len(runs):
        screen.line((f"  and {len(runs) - len(rows) + 1:,} more: --all", "dim"))
    for run in [r for r in runs if r.findings] if show_all else bad[:_DETAILED_RUNS]:
        screen.line()
        screen.line((run.path, "bold"))
        show_findings(
            screen, [f for f in run.findings if show_all or f.severity == "error"], show_all
        )
    if bad or warned:
        screen.line()
        screen.next(f"ckptctl audit {text.quote(runs[0].path)}")


def show_step(result: Audit, step: int) -> None:
    screen = Screen()
    for run in result.runs:
        verdict = "is broken" if run.count("error") else "passed: every byte was read"
        screen.line(
            _mark(run.count("error"), 0), (f" Step {step} {verdict}", "bold"), f" in {run.path}"
        )
        show_findings(screen, run.findings, show_all=True)
