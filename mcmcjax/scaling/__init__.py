"""Measure a kernel against the limits of optimal-scaling theory."""
