"""`cudnn-srelu bench`: our calls against their peers and the hardware's limits, in one run."""
