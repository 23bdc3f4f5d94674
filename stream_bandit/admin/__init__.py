"""What commands do to a deployment from outside. None of it runs in a worker."""
