"""The window and head-wise layers of students saved in formats 1 and 2, in plain PyTorch. No conversion makes them."""
