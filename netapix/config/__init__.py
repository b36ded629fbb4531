"""The `.npx` language: its keys, its sections, and their expansion into a flat list of layers."""
