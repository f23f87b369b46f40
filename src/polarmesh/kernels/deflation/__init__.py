"""What a deflation needs besides matrix products: its signs, and a bound on a Gram matrix."""
