"""Sets the limits on what can be imported. docs/importing.md lists the same figures."""

MAX_FILES = 50_000
MAX_FOLDER_DEPTH = 5  # torchrun's own log folders are four deep
MAX_WORLD = 1 << 18  # ranks

MAX_DUMP = 32 << 20  # bytes, unpacked; the recorder's default of 2,000 entries takes about one MiB
MAX_ENTRIES = 100_000  # and as many groups
MAX_FIELDS = 64  # of an entry or a group
MAX_CONTAINERS = 2_000_000  # in one dump: lists, dictionaries, and a pickle's strings
MAX_NESTING = 64  # open levels that are unwound in a pickle that was cut short

MAX_TEXT = 16 << 30  # bytes of one log, unpacked
MAX_LINE = 16_384  # characters; the rest of a line is not read
MAX_ROUNDS = 100  # of one node; the latest are kept
MAX_KEPT = 64 << 20  # bytes that the recognised exceptions, exits and time-outs may take


class Unreadable(Exception):
    """The files cannot be used. The message names the cause and is meant for the user."""
