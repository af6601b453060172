"""Only a value that a live job has yet to finish is forgiven."""

import pytest

from ckptctl.errors import InputError
from ckptctl.retention.metrics import _json_values

FIRST = '{"step":1,"loss":1}'
LAST = r'{"step":2,"data":{"loss":-1.5e-3},"ok":true,"note":"{a}\u00e9"}'


def test_a_last_value_may_be_cut_anywhere():
    for end in range(len(LAST)):
        assert len([*_json_values(f"{FIRST}\n{LAST[:end]}", "m")]) == 1


@pytest.mark.parametrize("fault", [" garbage ", '\n{"step":2,"lo', '\n{"step": x'])
def test_a_fault_before_a_whole_value_is_refused(fault):
    with pytest.raises(InputError, match="not JSON"):
        [*_json_values(FIRST + fault + LAST, "m")]
