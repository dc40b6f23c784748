"""Bulk jobs. The command reads and writes the files, and the running graph does the rest over HTTP."""
