"""Results in words and pictures: for the terminal, for the HTML report and for other programs."""
