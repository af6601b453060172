"""The Hugging Face Trainer's saves."""

import re

from ckptctl.formats.stepdirs.format import StepFormat


class HuggingFace(StepFormat):
    name = "huggingface"
    pattern = re.compile(r"checkpoint-([0-9]+)")
    marker = "trainer_state.json"
