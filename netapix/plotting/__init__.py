"""What all plots share: their style, their fonts, and how they reach a file."""
