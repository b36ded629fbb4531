"""One dataclass for each section of the config language, in a file for each family."""
