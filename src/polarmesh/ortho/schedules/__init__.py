"""The parts of a schedule: polynomials, their products, cost and rounding, and the designer."""
