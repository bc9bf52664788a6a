"""Graph pictures, plots and the HTML report."""
