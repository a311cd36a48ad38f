"""Engine configs: reading their YAML, what it means, and adding a tuned rule to it."""
