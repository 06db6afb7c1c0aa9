"""Bridge sampling: a normalised density near the draws, and the estimator that compares the two."""
