"""The Training view: curves, restarts, where a step's time goes, and the comparison with another job."""
