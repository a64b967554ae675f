"""Research beside the product. Only the command line imports it."""
