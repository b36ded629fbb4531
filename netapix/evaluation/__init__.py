"""A model's metrics on labelled data, and explanations of its predictions."""
