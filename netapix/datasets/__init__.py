"""Data to start with: well-known sets, and the demo's digits."""
