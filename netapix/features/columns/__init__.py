"""The kinds of column that a table can have. Each turns its cells into a few numbers."""
