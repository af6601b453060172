"""PyTorch distributed checkpoints."""

import re

from ckptctl.formats.stepdirs.format import StepFormat


class Dcp(StepFormat):
    name = "dcp"
    pattern = re.compile(r"step-([0-9]+)")
    marker = ".metadata"
