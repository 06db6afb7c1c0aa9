"""What users call: the checks of their input, the host's loop over the engine, and the fit."""
