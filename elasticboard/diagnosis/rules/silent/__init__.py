"""Faults with which a job runs on, and is worthless."""
