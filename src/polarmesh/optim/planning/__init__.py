"""Turns parameters into placements, buckets and a step's plan. It involves no other rank."""
