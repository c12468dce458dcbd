"""`elasticboard attach`: a job with no probe in it, seen through py-spy. It reads and never writes."""
