import pytest


@pytest.fixture
def plain_prompts(monkeypatch):
    """For a test that counts what a call's steps do, on a GPU as on a CPU."""
    monkeypatch.setattr("fusedops._generation.hook._REPLAYS_PROMPTS", ())
