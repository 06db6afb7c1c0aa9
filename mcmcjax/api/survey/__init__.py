"""Weighing what a run has seen: its modes, and the tails beyond its draws."""
