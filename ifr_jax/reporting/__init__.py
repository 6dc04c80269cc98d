"""Tables, plots and a page, made from stored results."""
