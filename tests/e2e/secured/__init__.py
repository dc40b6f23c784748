"""A server started by `headrace serve`, with a key, tracing, a handler and the other settings."""
