"""Holds what `watch` and `attach` share, which observe another launcher's job. It imports no torch."""
