"""Tables, plots and the HTML report, made from finished run folders."""
