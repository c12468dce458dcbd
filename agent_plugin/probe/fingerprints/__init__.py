"""Takes sparse fingerprints of a rank's weights and batches, which diagnosis compares with other ranks'.

`schedule.py` says when, `fingerprinter.py` puts one together, and each other file measures one thing.
"""
