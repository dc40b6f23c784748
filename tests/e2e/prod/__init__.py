"""Against configs/prod.yaml. A package, so that the server stops when its tests end."""
