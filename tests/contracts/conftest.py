import jax
import pytest


@pytest.fixture(autouse=True)
def _default_precision_for_float32_rows(request):
    row = getattr(request.node, "callspec", None) and request.node.callspec.params.get("make")
    with jax.enable_x64(not getattr(row, "is_narrow", False)):
        yield
