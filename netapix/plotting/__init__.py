"""Charts of plain arrays, and the style, colours and fonts that all plots share."""
