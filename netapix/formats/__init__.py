"""File formats: bytes to and from plain dataclasses and arrays. Nothing here knows the engine."""
