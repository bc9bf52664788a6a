"""What the vendor's compiler does to a graph before anything runs, as far as that changes its cost."""
