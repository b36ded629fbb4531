"""Config sections to networks, and networks to and from weight files."""
