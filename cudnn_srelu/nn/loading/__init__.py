"""Ways into our modules from models and checkpoints, and back."""
