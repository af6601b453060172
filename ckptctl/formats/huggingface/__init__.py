"""The Hugging Face Trainer: `checkpoint-N/`, of which it resumes from the highest."""
