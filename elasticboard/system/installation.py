"""Explains what a light install, which has only `requirements-training.txt`, cannot do."""

BOARD_MODULES = ("bokeh", "pandas", "panel", "PIL", "prometheus_client")


def explain_missing(module: str) -> str:
    """Returns the message for a user whose command needs one of BOARD_MODULES."""
    package = "Pillow" if module == "PIL" else module
    return (
        f"This needs {package}, which is not installed. Run `pip install .` in elasticboard's folder, "
        "or open the log on a machine that has the full install."
    )
