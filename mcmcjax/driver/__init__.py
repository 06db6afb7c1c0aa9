"""The compiled loops: `vmap` over chains and a loop over transitions, for any kernel."""
