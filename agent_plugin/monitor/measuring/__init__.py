"""Takes the ranks' measurements from their probes to the detectors, the pulse and the log."""
