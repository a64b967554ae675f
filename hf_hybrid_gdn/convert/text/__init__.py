"""The calibration text: read from the user's source, or written by the teacher."""
