"""Opens a source and follows its jobs, for the commands, the board and the Python API."""
