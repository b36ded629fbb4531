"""Corrects a finished table model for what its networks smooth over: single values of a column, and near twins.

Each correction averages the residuals of matching rows. It is judged on held-out rows, of which folds give one for
every row, and is kept only if its gain there is beyond chance.
"""
