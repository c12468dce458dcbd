import pytest


@pytest.fixture(autouse=True)
def ordinary_imports(monkeypatch):
    """Scripts run without `quick_imports`, which would hide a change in when their objects are collected."""
    monkeypatch.delenv("PYTHONPATH")
