"""Tells the user what diagnosis finds, on stderr and by alerts."""
