"""What users read: the casts in a graph, and where it departs from eager."""
