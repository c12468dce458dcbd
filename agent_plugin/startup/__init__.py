"""The start of `elasticboard run`: its flags, the names of job and node, and the wiring of its parts."""
