"""Recording and replaying decoding steps and short prompts."""
