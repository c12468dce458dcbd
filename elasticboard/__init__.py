"""See why a distributed PyTorch job hangs or crashes, and get it training again."""
