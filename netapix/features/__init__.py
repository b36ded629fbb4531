"""What a model's inputs and outputs mean. Each kind has one file, which owns its reading, what it measures on the
training part, its stored form, its figures and its answers.
"""
