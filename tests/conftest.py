import pytest


@pytest.fixture(params=["numpy", "cpu"])
def device(request):
    """Each back end in turn."""
    return request.param
