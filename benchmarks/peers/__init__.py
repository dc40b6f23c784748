"""The servers and libraries that we are measured against, each in an environment of its own."""
