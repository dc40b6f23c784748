"""Types and logic that every deployment may use."""
