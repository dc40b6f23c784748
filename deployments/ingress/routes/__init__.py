"""The HTTP routes of each protocol."""
