"""Runs of one model on several data sets, which share their compiled programs."""
