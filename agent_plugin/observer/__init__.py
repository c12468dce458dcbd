"""What `watch` and `attach` share: they observe a job that another launcher runs. Imports no torch."""
