"""Corrects a finished table model for what its networks smooth over: single values of a column, and near twins.

With folds, every row has an out-of-fold residual. Each correction averages those of matching rows. It is judged on rows
whose own residual it may not use, and is kept only if that gain is beyond chance.
"""
