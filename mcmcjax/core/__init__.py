"""What every other layer builds on: targets, the kernel protocol, preconditioners, noise."""
