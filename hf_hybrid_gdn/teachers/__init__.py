"""The one way to a teacher: loading it, checking parity, running a block, tapping its heads, sampling its text."""
