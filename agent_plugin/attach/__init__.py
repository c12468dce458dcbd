"""Implements `elasticboard attach`, which samples a running job with py-spy and never changes it."""
