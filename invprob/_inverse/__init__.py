"""The inverse layer: backward, age, recover and Bayes."""
