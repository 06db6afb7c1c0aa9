"""What is kept of the transitions: draws or moments, and running tallies."""
