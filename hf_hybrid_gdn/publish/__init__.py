"""Getting a student to other people: its card, and the Hub."""
