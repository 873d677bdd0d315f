"""Which tier of the tests a row of a contract belongs to."""

import pytest


def marks_of(name, quick, slow):
    """Keep a row's tests on one worker, and leave an unnamed row to `make test-all`.

    Every row compiles programs of its own, so CI has time for only some.
    """
    tier = pytest.mark.slow if name in slow else pytest.mark.exhaustive
    return [pytest.mark.xdist_group(name), *([] if name in quick else [tier])]
