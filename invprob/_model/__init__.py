"""The model layer: generators, labels, validation, noise, errors and the table reader."""
