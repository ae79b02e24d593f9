"""What `fit` and `sample` return."""
