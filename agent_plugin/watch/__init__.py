"""`elasticboard watch`: full probes in a job that another launcher starts. Imports no torch."""
