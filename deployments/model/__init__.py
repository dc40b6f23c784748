"""The deployment that owns one model."""
