"""What knows of other libraries. None of them is imported, or changed, until it is used."""
