"""Tables, LaTeX, plots and HTML reports."""
