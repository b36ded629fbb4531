"""Corrects a finished table model for what its networks smooth over: single values of a column, and near twins.

Each correction goes by the training rows that match. It is judged on held-out rows, which with folds are all of them,
and is kept only if its gain there is beyond chance.
"""
