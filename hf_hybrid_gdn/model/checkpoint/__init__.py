"""What is saved: format versions, the memory alone, and the remote code."""
