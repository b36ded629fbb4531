"""Searching for better settings, and comparing runs."""
