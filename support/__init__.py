"""What knows nothing of graphs: errors, safe writes, text and worker pools."""
