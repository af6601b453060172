"""The Hugging Face Trainer: `checkpoint-N/`, of which it resumes from the highest."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptctl.formats.base import Options
from ckptctl.formats.stepdirs.format import StepFormat, numbered
from ckptctl.storage import Listing

if TYPE_CHECKING:
    from ckptctl.formats.stepdirs.layout import Layout


class HuggingFace(StepFormat):
    name = "huggingface"

    def steps(self, listing: Listing, options: Options) -> list[tuple[int, str]]:
        return numbered(listing, "checkpoint-")

    def might_be_save(self, listing: Listing) -> bool:
        signs = ("trainer_state.json", "rng_state.pth", "rng_state_0.pth")
        return any(name in listing.files for name in signs)

    def layout(self) -> Layout:
        from ckptctl.formats.huggingface.layout import TrainerLayout

        return TrainerLayout()
