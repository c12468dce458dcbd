"""Starts `elasticboard run`: parses its flags, names the job and the node, and connects its parts."""
