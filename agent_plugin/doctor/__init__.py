"""Implements `elasticboard doctor`, which checks a set of nodes before a job. See docs/doctor.md."""
