"""Moving the chains: blocks on the device, steered from the host."""
