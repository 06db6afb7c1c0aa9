"""`sample`: the host loop that warms up, draws, checks its own work and builds a `Fit`."""
