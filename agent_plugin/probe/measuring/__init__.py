"""Takes numbers from the training, such as the loss. `meter.py` tells how to add one."""
