"""Each trainer's files to the model and back."""

from ckptctl.formats.base import Format
from ckptctl.formats.dcp import Dcp
from ckptctl.formats.huggingface import HuggingFace
from ckptctl.formats.tensorflow import TensorFlow
from ckptctl.formats.verl import Verl

# TensorFlow comes last: it takes any file that the user names for a state file.
FORMATS: dict[str, Format] = {f.name: f for f in (Verl(), HuggingFace(), Dcp(), TensorFlow())}
