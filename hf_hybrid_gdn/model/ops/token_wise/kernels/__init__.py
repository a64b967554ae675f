"""The operations of `reference` in Triton, in place on the same pools and with no word from the host."""
