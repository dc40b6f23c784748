"""Models that read a text once: embeddings, scores and labels."""
