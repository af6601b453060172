"""What a job logged: its event files and tables, and the score of each checkpoint."""
