"""The deployment that takes live calls."""
