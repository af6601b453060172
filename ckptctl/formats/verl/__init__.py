"""verl's saves."""

import re

from ckptctl.formats.stepdirs.format import StepFormat


class Verl(StepFormat):
    name = "verl"
    pattern = re.compile(r"global_step_([0-9]+)")
    marker = "data.pt"
