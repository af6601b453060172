"""What a tensor's name says of it."""

from __future__ import annotations

import re

_LONGEST = 300
_PARAMETER = re.compile(
    r"_?(?:(?:\w*proj|recurrent|depthwise|pointwise|output|lora)_)?(?:weights?|kernel|bias(?:es)?)"
    r"(?:_(?:[ih][hr](?:_l[0-9]+)?(?:_reverse)?|[abgv]|orig|[0-9]+))?"
    r"|gamma|beta|w[0-9]*|lora_\w+|vera_lambda_[bd]"
)
_STATE = re.compile(
    r"optim(?:i[sz]er|[._0-9]|[gd]\.)|opt_state|param_groups|exp_avg|(?:^|\.)state\.[0-9]+\."
    r"|(?:^|\.)(?:callbacks|loops|hyper_parameters|_?grad(?:ient)?s?|_?metrics|keras_api)\."
)
# These count only where the name does not end like a parameter's: OPT is a model too.
_OTHER_WORDS = re.compile(
    r"(?:^|[._])(?:opt|adam|rmsprop|adagrad|momentum|scaler|schedulers?|rng|metric|loss(?:es)?"
    r"|best|running|moving|buf|buffers?|queue|cached?|bank|history|mask|stats)(?:$|[._0-9])"
)
_FLAT = re.compile(r"flat_param|fp32_flat_groups")
_TRAINABLE = re.compile(r"(?:^|\.)_?trainable_variables\.")
_KERAS_LAYER = re.compile(r"(?:dense|conv|embedding|cell|kernel)\w*\.vars\.[0-9]+$")
_TABLE = re.compile(r"emb|wte|table")
_SLOT = re.compile(r"opt|exp_avg|adam|momentum")


def weight(name: str) -> bool | None:
    """True for a parameter, False for state that training does not learn, None if unknown."""
    dotted = name[-_LONGEST:].lower().replace("/", ".")
    # Keras 3 may reach the model's variables through the optimizer first.
    if is_flat(dotted) or _TRAINABLE.search(dotted):
        return "exp_avg" not in dotted and "optimizer_slot" not in dotted
    if _STATE.search(dotted):
        return False
    above, _, leaf = dotted.rpartition(".")
    if _PARAMETER.fullmatch(leaf) or _KERAS_LAYER.search(dotted):
        return True
    # TensorFlow 1 names a slot after its variable: `dense/kernel/Adam`.
    slot = "/" in name and above.endswith(("kernel", "bias"))
    if slot or _OTHER_WORDS.search(dotted):
        return False
    # In torch, a table of weights ends in `weight`. One that does not may be a store of features.
    return True if "/" in name and leaf.endswith(("embedding", "embeddings")) else None


def is_flat(name: str) -> bool:
    """Whether it is many parameters in a row, as FSDP and ZeRO-3 keep them."""
    return bool(_FLAT.search(name))


def has_table(name: str) -> bool:
    """Whether it is or may hold an embedding, of which a step changes only some rows."""
    return is_flat(name) or bool(_TABLE.search(name.lower()))


def is_slot(name: str) -> bool:
    """Whether a tensor that is no weight is an optimizer's."""
    return bool(_SLOT.search(name.lower()))
