"""Where a checkpoint came from: the functions behind `ckptctl lineage`."""

from ckptctl.api.lineage.identifying import identify
from ckptctl.api.lineage.linking import link, unlink
from ckptctl.api.lineage.provenance import attach, forget_trials, import_trials, trials
from ckptctl.api.lineage.showing import of_survey, show
from ckptctl.lineage.graph import Lineage

__all__ = [
    "Lineage",
    "attach",
    "forget_trials",
    "identify",
    "import_trials",
    "link",
    "of_survey",
    "show",
    "trials",
    "unlink",
]
