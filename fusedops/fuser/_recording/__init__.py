"""Notes the calls that a user's function makes."""
