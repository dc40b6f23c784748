"""The deployment that turns text into token ids."""
