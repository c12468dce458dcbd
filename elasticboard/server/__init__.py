"""The board as a web page: access control, sessions and /metrics. Importing this loads no Panel."""
