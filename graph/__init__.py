"""Composes the deployments into one Serve application."""
