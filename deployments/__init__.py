"""The parts of the graph, and the libraries that they share."""
