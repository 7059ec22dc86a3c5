import pytest

from bench import timeline


@pytest.fixture(autouse=True)
def stopped():
    yield
    timeline.stop()
