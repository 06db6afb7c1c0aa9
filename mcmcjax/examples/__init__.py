"""Worked problems, written on the public API alone."""
