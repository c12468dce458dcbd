"""The node's part in finding silent faults: its ranks' fingerprints, and what their losses say."""
