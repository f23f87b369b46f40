"""What a recording holds, and the file that each rank writes it to."""
