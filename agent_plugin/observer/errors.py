"""What `watch` and `attach` tell a user who cannot go on."""


class CannotObserve(Exception):
    """The message names the cause and what to do."""

    def __init__(self, message: str, exit_code: int = 2) -> None:
        super().__init__(message)
        self.exit_code = exit_code
