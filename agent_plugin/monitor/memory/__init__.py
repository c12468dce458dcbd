"""Finds ranks whose memory grows from step to step."""
