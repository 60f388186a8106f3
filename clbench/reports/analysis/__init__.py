"""Groups runs, and computes statistics over them."""
