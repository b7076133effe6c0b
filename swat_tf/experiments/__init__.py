"""Work of several steps or many runs: training for release, assessing a model, and comparing methods."""
