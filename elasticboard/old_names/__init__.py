"""Keeps released imports working for modules that have moved.

This folder is on `elasticboard.__path__`, so each file here is found as `elasticboard.NAME`.
"""
