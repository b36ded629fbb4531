"""A table's numbers, booleans, dates and categories as one input. Each kind of column has a file.

`fit` may look at a whole table to infer a column's schema. After that, `transform` reads each cell by itself.
The two exceptions always warn: a text file that proves another decimal mark, and dates in an order that training
never saw.
"""

from netapix.features.table import category, date, input, number

__all__ = ["category", "date", "input", "number"]
