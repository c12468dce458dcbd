"""Records a few steps with torch.profiler, when `elasticboard profile` asks for that."""
