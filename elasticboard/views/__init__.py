"""Renders what the page, the notebook and the report show.

A view is a function from a `Scene` to HTML. A `Viewer` keeps what one person is looking at and turns
clicks into commands, and `Surface`, the Panel component, carries both between Python and a browser.
"""
