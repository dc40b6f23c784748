"""Wire protocols: each parses into typed requests and renders typed results."""
