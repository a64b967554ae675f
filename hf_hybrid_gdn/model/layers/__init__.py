"""The mixers: what stands in for a teacher's attention."""
