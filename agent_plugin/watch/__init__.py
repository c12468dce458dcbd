"""Implements `elasticboard watch`, which puts probes into another launcher's job. It imports no torch."""
