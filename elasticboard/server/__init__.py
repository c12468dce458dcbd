"""Serves the board as a web page, with access control and /metrics. Importing this loads no Panel."""
