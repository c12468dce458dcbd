"""Keeps released imports working for modules that have moved.

This folder is on `agent_plugin.__path__`, so each file here is found as `agent_plugin.NAME`.
"""
