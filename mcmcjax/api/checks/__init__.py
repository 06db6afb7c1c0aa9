"""The ways in which a run may be wrong, and how each is noticed."""
