"""What a tensor's name says of it."""

from __future__ import annotations

import re

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_SEPARATORS = re.compile(r"[./]")
_OPTIMIZER = re.compile(
    r"(?:^|[./_])(?:optim(?:i[sz]ers?)?|opt|param_groups|exp_avg|momentum|optimizer_slot)"
    r"(?:$|[./_0-9])|/(?:adam|rmsprop|adagrad|adadelta|ftrl)(?:_[0-9]+|_[mv])?$"
)
_OTHER_STATE = re.compile(
    r"(?:^|\.)(?:callbacks|loops|hyper_parameters|(?:lr_)?schedulers?|(?:grad_?)?scaler|rng\w*)\."
    r"|(?:^|[./])_?(?:metrics?|keras_api)[./]"
)
_PARAMETER = re.compile(
    r"_?(?:\w+_)?(?:weight|kernel|bias|embeddings|gamma|beta|lora_[ab]|flat_param)"
    r"(?:_(?:[ih][hr]_l[0-9]+(?:_reverse)?|[gv]|orig|[0-9]+))?"
)


def weight(name: str) -> bool | None:
    """True for a parameter, False for state that is no part of the model, None if unknown."""
    name = name.removesuffix(_VALUE).lower()
    if "optimizer_slot" not in name and "_trainable_variables/" in name:
        return True  # Keras 3 may reach the model's variables through the optimizer first
    if _OPTIMIZER.search(name) or _OTHER_STATE.search(name):
        return False
    return True if _PARAMETER.fullmatch(_SEPARATORS.split(name)[-1][-80:]) else None
